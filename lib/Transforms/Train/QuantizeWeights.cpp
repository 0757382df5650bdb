#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_QUANTIZEWEIGHTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

bool hasFourBits(Encoding encoding) {
  return !llvm::is_contained(
      {Encoding::Plain, Encoding::Int8, Encoding::Fp8, Encoding::Uint8},
      encoding);
}

/// A weight, and the encoding that it is to get.
struct Choice {
  Shape matrix() {
    Shape shape(weight.getType().getShape());
    if (weight.getTransposed())
      std::swap(shape.back(), shape[shape.size() - 2]);
    return shape;
  }
  ArrayRef<int64_t> grouping() {
    return weight.getShipped() == encoding ? weight.getGrouping()
                                           : ArrayRef<int64_t>();
  }
  RankedTensorType type() {
    return encoding == Encoding::Plain
               ? weight.getType()
               : getEncodedType(weight.getContext(), encoding, matrix(),
                                grouping());
  }
  /// A second rounding is worth it only if it halves the weight.
  bool gainsFrom(Encoding other) const {
    return encoding == Encoding::Plain ||
           (hasFourBits(other) && !hasFourBits(encoding));
  }
  bool isInner() {
    return weight.getLayer() == Layer::Linear && !weight.getExact();
  }

  VariableOp weight;
  Encoding encoding = Encoding::Plain;
};

/// Four bits cost more accuracy, so they come only after all weights have 8.
void chooseToSave(MutableArrayRef<Choice> choices, Encoding fourBits,
                  int64_t saving) {
  for (Choice &choice : choices)
    saving -= bytesOf(choice.weight.getType()) - bytesOf(choice.type());
  for (const Encoding encoding : {Encoding::Int8, fourBits}) {
    for (Choice &choice : choices) {
      const int64_t gain = bytesOf(choice.type()) -
                           bytesOf(Choice{choice.weight, encoding}.type());
      if (saving > 0 && gain > 0 && choice.isInner() &&
          choice.gainsFrom(encoding)) {
        saving -= gain;
        choice.encoding = encoding;
      }
    }
  }
}

void encode(ModuleOp module, MutableArrayRef<Choice> choices) {
  DenseMap<StringRef, VariableOp> encoded;
  for (Choice &choice : choices) {
    if (choice.encoding == Encoding::Plain)
      continue;
    const Shape matrix = choice.matrix();
    choice.weight.setType(choice.type());
    choice.weight.setMatrix(matrix);
    choice.weight.setEncoding(choice.encoding);
    if (choice.grouping().empty())
      choice.weight.removeGroupingAttr();
    choice.weight.removeShippedAttr();
    encoded[choice.weight.getSymName()] = choice.weight;
  }
  if (encoded.empty())
    return;
  rewriteEach(module, [&](graph::Builder &b, Operation *op) -> Value {
    auto read = dyn_cast<ReadOp>(op);
    VariableOp weight = read ? encoded.lookup(read.getVariable()) : nullptr;
    if (!weight)
      return nullptr;
    const ArrayRef<int64_t> shape = weight.getMatrixAttr();
    const Value rows = b.make<DequantizeOp>(
        read.getType().clone({productOf(shape.drop_back()), shape.back()}),
        b.read(weight), ValueRange(), weight.getEncodingAttr(),
        weight.getGroupingAttr(), nullptr);
    const Value whole = b.reshape(rows, shape);
    const int64_t last = std::ssize(shape) - 1;
    return weight.getTransposed() ? b.swapAxes(whole, last - 1, last) : whole;
  });
}

/// The frozen weights that can be encoded, each as it was shipped.
SmallVector<Choice> listChoices(ModuleOp module) {
  SmallVector<Choice> choices;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    const int64_t rank = variable.getType().getRank();
    if (variable.getRole() == VariableRole::Frozen && variable.getLayer() &&
        (variable.getLayer() == Layer::Linear || variable.getShipped()) &&
        (rank == 2 || rank == 3))
      choices.push_back(
          {variable, variable.getShipped().value_or(Encoding::Plain)});
  }
  return choices;
}

struct QuantizeWeights : impl::QuantizeWeightsBase<QuantizeWeights> {
  using Base::Base;

  void runOnOperation() override {
    const Location unknown = UnknownLoc::get(&getContext());
    if (!llvm::is_contained({"none", "int8", "nf4", "auto"},
                            StringRef(encoding))) {
      emitError(unknown) << "--quantize takes none, int8, nf4 or auto, not '"
                         << encoding.getValue() << "'";
      return signalPassFailure();
    }
    SmallVector<Choice> choices = listChoices(getOperation());
    for (Choice &choice : choices) {
      if (choice.type())
        continue;
      emitError(unknown) << "the shape of '" << choice.weight.getSymName()
                         << "' does not suit its encoding, "
                         << stringifyEncoding(choice.encoding);
      return signalPassFailure();
    }
    if (encoding != "none" &&
        llvm::none_of(choices, std::mem_fn(&Choice::isInner))) {
      emitError(
          unknown,
          "--quantize applies to the frozen weights of linear layers below the "
          "head, "
          "and there is none: a weight that trains needs its full precision. "
          "Add --lora-rank=16, or --freeze some layers");
      return signalPassFailure();
    }
    const Encoding fourBits =
        doubleQuant ? Encoding::Nf4 : Encoding::Nf4WideScales;
    const Encoding asked = encoding == "int8" ? Encoding::Int8 : fourBits;
    if (encoding == "auto")
      chooseToSave(choices, fourBits, saving);
    else if (encoding != "none")
      for (Choice &choice : choices)
        if (choice.isInner() && choice.gainsFrom(asked))
          choice.encoding = asked;
    encode(getOperation(), choices);
  }
};

} // namespace
} // namespace memopt
