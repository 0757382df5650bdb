// The rules of a recurrent layer and of its gradient, which share most of them.

#include "Windows.h"
#include "base/Error.h"
#include "kernels/recurrence/Contract.h"

using namespace mlir;

namespace memopt::graph {
namespace {

/// The code of cuDNN's kernels, and of the products that they call.
constexpr int64_t kCudnnRecurrenceBytes = 12 * kMiB;

template <typename Op>
RecurrenceSizes sizesOf(Op op) {
  const ArrayRef<int64_t> input = shapeOf(op.getInput());
  const ArrayRef<int64_t> hidden = shapeOf(op.getHidden());
  return {static_cast<RecurrenceSizes::Cell>(op.getKind()),
          input[0],
          input[1],
          input[2],
          hidden[0],
          hidden[2]};
}

/// The batch is the last axis but one of every tensor except the weights.
template <typename Op>
SmallVector<LoopAxis> batchAxisOf(Op op) {
  const auto axisOf = [](Value value) -> int64_t { return rankOf(value) - 2; };
  static_assert(LoopAxis::kNone == -1, "the weights have one axis");
  return {{llvm::map_to_vector<4>(op->getOperands(), axisOf),
           llvm::map_to_vector<4>(op->getResults(), axisOf),
           sizesOf(op).batch}};
}

/// A product and an elementwise kernel per step, and a few around them.
template <typename Op>
int64_t countLaunches(Op op) {
  const RecurrenceSizes n = sizesOf(op);
  return op.getCudnn() ? n.directions * (2 * n.steps + 8) : 1;
}

} // namespace

RecurrenceOp RecurrenceOp::make(Builder &b, Cell kind, Value input,
                                Value weights, Value hidden, Value cell) {
  const RecurrenceSizes n{static_cast<RecurrenceSizes::Cell>(kind),
                          shapeOf(input)[0],
                          shapeOf(input)[1],
                          shapeOf(input)[2],
                          shapeOf(hidden)[0],
                          shapeOf(hidden)[2]};
  n.requireInRange("a recurrence ");
  ShapedType type = typeOf(input);
  return b.make<RecurrenceOp>(
      type.clone({n.steps, n.batch, n.directions * n.units}),
      type.clone({n.batch, n.reservePerRow()}), cell ? cell.getType() : Type(),
      kind, input, weights, hidden, cell, false);
}

void RecurrenceOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  const Type element = elementOf(getInput());
  SmallVector<Value> cells;
  if (getCell())
    cells = {getCell(), b.cast(out.take(getLastCell()), element)};
  auto gradient = b.make<RecurrenceGradOp>(
      getOperandTypes(), getKind(), getInput(), getWeights(), getHidden(),
      getOutput(), getReserve(), b.cast(cotangent, element), cells, false,
      false);
  for (const auto [operand, result] :
       llvm::zip(getOperands(), gradient.getResults()))
    out.add(operand, [&]() -> Value { return result; });
}

SmallVector<LoopAxis> RecurrenceOp::getLoopAxes() { return batchAxisOf(*this); }

PrecisionRule RecurrenceOp::getPrecisionRule() { return PrecisionRule::Narrow; }

bool RecurrenceOp::narrowsAllResults() { return true; }

bool RecurrenceOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return isDenseAndAligned(layout);
}

int64_t RecurrenceOp::countSteps() { return sizesOf(*this).steps; }

int64_t RecurrenceOp::getLaunches() { return countLaunches(*this); }

int64_t RecurrenceOp::getLibraryBytes() { return kCudnnRecurrenceBytes; }

SmallVector<LoopAxis> RecurrenceGradOp::getLoopAxes() {
  return batchAxisOf(*this);
}

bool RecurrenceGradOp::acceptsLayout(unsigned /*operand*/,
                                     const Layout &layout) {
  return isDenseAndAligned(layout);
}

bool RecurrenceGradOp::isRepeatable() { return false; }

int64_t RecurrenceGradOp::getLaunches() { return countLaunches(*this); }

} // namespace memopt::graph
