#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_QUANTIZEWEIGHTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// A weight, and the encoding that it is to get.
struct Choice {
  ArrayRef<int64_t> shape() { return weight.getType().getShape(); }
  Shape matrix() {
    return weight.getTransposed() ? Shape{shape()[1], shape()[0]}
                                  : Shape(shape());
  }
  RankedTensorType type() {
    return encoding == Encoding::Plain
               ? weight.getType()
               : getEncodedType(weight.getContext(), encoding, matrix());
  }

  VariableOp weight;
  Encoding encoding = Encoding::Plain;
};

/// Four bits cost more accuracy, so they come only after all weights have 8.
void chooseToSave(MutableArrayRef<Choice> choices, Encoding fourBits,
                  int64_t saving) {
  for (const Encoding encoding : {Encoding::Int8, fourBits}) {
    for (Choice &choice : choices) {
      const int64_t gain = bytesOf(choice.type()) -
                           bytesOf(Choice{choice.weight, encoding}.type());
      if (saving > 0 && gain > 0) {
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
    encoded[choice.weight.getSymName()] = choice.weight;
  }
  rewriteEach(module, [&](graph::Builder &b, Operation *op) -> Value {
    auto read = dyn_cast<ReadOp>(op);
    VariableOp weight = read ? encoded.lookup(read.getVariable()) : nullptr;
    if (!weight)
      return nullptr;
    const Value matrix = b.make<DequantizeOp>(
        read.getType().clone(weight.getMatrixAttr().asArrayRef()),
        b.read(weight), weight.getEncodingAttr());
    return weight.getTransposed() ? b.swapAxes(matrix, 0, 1) : matrix;
  });
}

struct QuantizeWeights : impl::QuantizeWeightsBase<QuantizeWeights> {
  using Base::Base;

  void runOnOperation() override {
    const Location unknown = UnknownLoc::get(&getContext());
    if (!llvm::is_contained({"int8", "nf4", "auto"}, StringRef(encoding))) {
      emitError(unknown) << "--quantize takes none, int8, nf4 or auto, not '"
                         << encoding.getValue() << "'";
      return signalPassFailure();
    }
    const Encoding fourBits =
        doubleQuant ? Encoding::Nf4 : Encoding::Nf4WideScales;
    const Encoding first = encoding == "auto"   ? Encoding::Plain
                           : encoding == "int8" ? Encoding::Int8
                                                : fourBits;
    SmallVector<Choice> choices;
    for (VariableOp variable : getOperation().getOps<VariableOp>())
      if (variable.getRole() == VariableRole::Frozen &&
          variable.getLayer() == Layer::Linear &&
          variable.getType().getRank() == 2)
        choices.push_back({variable, first});
    if (choices.empty()) {
      emitError(
          unknown,
          "--quantize applies to the frozen weights of linear layers below the "
          "head, "
          "and there is none: a weight that trains needs its full precision. "
          "Add --lora-rank=16, or --freeze some layers");
      return signalPassFailure();
    }
    if (encoding == "auto")
      chooseToSave(choices, fourBits, saving);
    encode(getOperation(), choices);
  }
};

} // namespace
} // namespace memopt
