#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {

/// Each row with its halves swapped, and the new first half times `sign`.
static Value swapHalves(Builder &b, Value rows, double sign) {
  Shape shape(shapeOf(rows));
  shape.back() /= 2;
  shape.insert(shape.end() - 1, 2);
  const int64_t axis = rankOf(rows) - 1;
  const Value halves = b.reshape(rows, shape);
  const Value first = b.slice(halves, axis, 0, 1);
  const Value second =
      b.mul(b.broadcast(b.slice(halves, axis, 1, 1), shape), sign);
  const Value isFirst = b.eq(b.positions(shape, axis), 0);
  return b.reshape(b.select(isFirst, second, first), shapeOf(rows));
}

LogicalResult RotaryOp::verify() {
  for (const Value operand : getOperands())
    if (shapeOf(operand) != getType().getShape() || !isFloat(operand) ||
        rankOf(operand) == 0 || shapeOf(operand).back() % 2 != 0)
      return emitOpError(
          "needs floats of its own shape, in rows of even length");
  return success();
}

Value RotaryOp::decompose(Builder &b) {
  const Value straight = b.mul(getInput(), getCos());
  return b.add(straight, b.mul(swapHalves(b, getInput(), -1), getSin()));
}

void RotaryOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getCos(), [&] { return b.mul(cotangent, getInput()); });
  out.add(getSin(),
          [&] { return b.mul(cotangent, swapHalves(b, getInput(), -1)); });
  out.add(getInput(), [&] {
    const Value straight = b.mul(cotangent, getCos());
    const Value turned = swapHalves(b, cotangent, -1);
    return b.sub(straight, b.mul(turned, swapHalves(b, getSin(), 1)));
  });
}

SmallVector<LoopAxis> RotaryOp::getLoopAxes() {
  return matchingAxes(
      *this, [&](int64_t axis) { return axis + 1 < rankOf(getInput()); });
}

} // namespace memopt::graph
