#include "memopt/Transforms/Passes.h"

#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"
#include "kernels/dequantize/Contract.h"
#include "memopt/Support/Target.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_MERGEADAPTERS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// The values of these lie anywhere between two of 16 bits, so a change smaller
/// than that gap is kept on average. Other encodings would round it away.
bool decodesFinely(DequantizeOp weight) {
  return llvm::is_contained({graph::Encoding::Int8, graph::Encoding::Nf4,
                             graph::Encoding::Nf4WideScales},
                            weight.getEncoding());
}

struct Scaled {
  Value value;
  double scale = 1;
};

/// Looks under casts and constant factors.
Scaled unscale(Value value) {
  if (const ValueRange cast = matchMap(value, Function::Copy);
      !cast.empty() && isFloat(value))
    return unscale(cast[0]);
  const ValueRange terms = matchMap(value, Function::Mul);
  for (size_t side = 0; side < terms.size(); ++side) {
    if (const std::optional<Number> factor = splatOf(terms[side])) {
      const Scaled inner = unscale(terms[1 - side]);
      return {inner.value, inner.scale * static_cast<double>(*factor)};
    }
  }
  return {value};
}

/// Whether a matrix is all of a tensor of its own, or of that one's transpose.
bool isWhole(Value matrix, bool isTransposed) {
  const Layout layout = layoutOf(matrix);
  const ArrayRef<int64_t> shape = shapeOf(matrix);
  return rankOf(layout.root) == 2 && countOf(layout.root) == countOf(matrix) &&
         shapeOf(layout.root)[0] == shape[isTransposed ? 1 : 0] &&
         layout.strides() ==
             (isTransposed ? Shape{1, shape[0]} : Shape{shape[1], 1});
}

/// x W + s (x F) G is x (W + s F G).
Value merge(graph::Builder &b, MatmulOp product) {
  auto weight = layoutOf(product.getRhs()).root.getDefiningOp<DequantizeOp>();
  if (!weight || !decodesFinely(weight) || !weight.getFactors().empty() ||
      product.getFp8() || !product.hasAddend() ||
      typeOf(weight).getElementTypeBitWidth() != 16)
    return nullptr;
  auto widening = product.getBias().getDefiningOp<MatmulOp>();
  if (!widening)
    return nullptr;
  const auto [thin, scale] = unscale(widening.getLhs());
  auto narrowing = thin.getDefiningOp<MatmulOp>();
  if (!narrowing || narrowing.getBias() ||
      !areAlike(narrowing.getLhs(), product.getLhs()) ||
      !DequantizeForm::suitsFactors(widening.getDepth(), shapeOf(weight)[1]))
    return nullptr;

  const bool isTransposed = isWhole(product.getRhs(), true);
  if (!isWhole(product.getRhs(), isTransposed))
    return nullptr;
  SmallVector<Value> factors;
  for (const Value factor : {narrowing.getRhs(), widening.getRhs()}) {
    if (!isWeight(factor) || !isWhole(factor, isTransposed) ||
        elementOf(factor) != elementOf(weight))
      return nullptr;
    factors.insert(isTransposed ? factors.begin() : factors.end(),
                   layoutOf(factor).root);
  }
  auto merged = cast<DequantizeOp>(b.clone(*weight.getOperation()));
  merged.getFactorsMutable().assign(factors);
  merged.setScaleAttr(b.getF64FloatAttr(scale));
  return b.matmul(product.getLhs(), b.replayViews(product.getRhs(), merged),
                  widening.getBias());
}

struct MergeAdapters : impl::MergeAdaptersBase<MergeAdapters> {
  void runOnOperation() override {
    if (const Target target = Target::of(getOperation());
        target.isGpu() && target.getMmaDepth() == 0)
      return;
    rewriteEach(getOperation(), [](graph::Builder &b, Operation *op) {
      auto product = dyn_cast<MatmulOp>(op);
      return product ? merge(b, product) : nullptr;
    });
  }
};

} // namespace
} // namespace memopt
