#include "Windows.h"

using namespace mlir;

namespace memopt::graph {

static SmallVector<LoopAxis> batchAndChannels(Operation *op) {
  return matchingAxes(op, [&](int64_t axis) {
    return axis == 0 || axis + 1 == rankOf(op->getResult(0));
  });
}

void PoolOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getInput(), [&]() -> Value {
    return b.make<PoolGradOp>(
        getInput().getType(), b.cast(cotangent, elementOf(getInput())),
        getChoices(), getWindow(), getStrides(), getDilations(), getPadding());
  });
}

SmallVector<LoopAxis> PoolOp::getLoopAxes() { return batchAndChannels(*this); }

bool PoolOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return isDenseAndAligned(layout);
}

SmallVector<LoopAxis> PoolGradOp::getLoopAxes() {
  return batchAndChannels(*this);
}

bool PoolGradOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return isDenseAndAligned(layout);
}

} // namespace memopt::graph
