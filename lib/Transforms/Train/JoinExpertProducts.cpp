#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "kernels/experts/Tiles.h"
#include "memopt/Dialect/Graph/Launches.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_JOINEXPERTPRODUCTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

ExpertMatmulOp matchSoleProduct(Value value) {
  auto product = value.getDefiningOp<ExpertMatmulOp>();
  return product && value.hasOneUse() && !product.getThinLhs() ? product
                                                               : nullptr;
}

/// An adapter's product joins its layer's, forward and backward, so that
/// neither result is stored.
Value joinThin(graph::Builder &b, Value sum) {
  return matchEitherWay(
      sum, Function::Add, [&](Value first, Value second) -> Value {
        ExpertMatmulOp deep = matchSoleProduct(first);
        ExpertMatmulOp thin = matchSoleProduct(second);
        if (!deep || !thin || thin.getBias() || thin.getEncoding() ||
            deep.getChoices() != thin.getChoices() ||
            deep.getExperts() != thin.getExperts() ||
            deep.getType() != thin.getType() ||
            thin.getDepth() > deep.getDepth() || thin.getDepth() % 8 != 0)
          return nullptr;
        auto joined = cast<ExpertMatmulOp>(b.clone(*deep.getOperation()));
        joined.getThinLhsMutable().assign(thin.getLhs());
        joined.getThinRhsMutable().assign(thin.getRhs());
        // These two take any float, and a wider copy would be stored.
        sum.replaceUsesWithIf(joined, [](OpOperand &use) {
          return isa<MapOp, ReduceOp>(use.getOwner());
        });
        return b.cast(joined, elementOf(sum));
      });
}

void decodeInside(ExpertMatmulOp product, const Target &target) {
  const Layout layout = layoutOf(product.getRhs());
  auto expanded = layout.root.getDefiningOp<DequantizeOp>();
  if (!expanded || product.getEncoding() ||
      countOf(expanded) != countOf(product.getRhs()))
    return;
  const ExpertsForm form(describeLaunch(product, Layout::dense));
  const int64_t width = shapeOf(expanded)[1];
  const int64_t each = form.experts > 1 ? form.depth * form.columns : 0;
  const bool isReversed =
      width == form.columns && layout.strides() == Shape{each, width, 1};
  const bool isAsStored =
      width == form.depth && layout.strides() == Shape{each, 1, width};
  const bool canDecode =
      !target.isGpu() || (target.getMmaDepth() > 0 && suitsTensorCores(form));
  if (!canDecode || width % kDecodedRun != 0 || !(isReversed || isAsStored))
    return;
  product.getRhsMutable().assign(expanded.getStored());
  product.setEncoding(expanded.getEncoding());
  product.setGroupingAttr(expanded.getGroupingAttr());
  product.setReversed(isReversed);
}

struct JoinExpertProducts : impl::JoinExpertProductsBase<JoinExpertProducts> {
  void runOnOperation() override {
    const Target target = Target::of(getOperation());
    rewriteEach(getOperation(), [](graph::Builder &b, Operation *op) {
      return isa<MapOp>(op) ? joinThin(b, op->getResult(0)) : Value();
    });
    rewriteEach(getOperation(), [&](graph::Builder &, Operation *op) {
      if (auto product = dyn_cast<ExpertMatmulOp>(op))
        decodeInside(product, target);
      return Value();
    });
  }
};

} // namespace
} // namespace memopt
