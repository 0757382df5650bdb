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

std::string describeRange() {
  return concat("has over two directions, or more steps, rows, features or "
                "units than the limit of ",
                kMostRecurrenceSize);
}

/// `cells` are the op's values that only an LSTM has, null where absent.
template <typename Op>
LogicalResult verifyRecurrence(Op op, ArrayRef<Value> cells) {
  if (rankOf(op.getInput()) != 3 || rankOf(op.getHidden()) != 3 ||
      !isFloat(op.getInput()))
    return op.emitOpError("takes floats of [step, batch, feature], and states "
                          "of [direction, batch, unit]");
  const RecurrenceSizes n = sizesOf(op);
  if (!n.isInRange())
    return op.emitOpError(describeRange());
  if (shapeOf(op.getHidden())[1] != n.batch ||
      Shape(shapeOf(op.getOutput())) !=
          Shape{n.steps, n.batch, n.directions * n.units} ||
      rankOf(op.getReserve()) != 2 || shapeOf(op.getReserve())[0] != n.batch)
    return op.emitOpError("needs a state, an output and a reserve for each of "
                          "the batch");
  if (Shape(shapeOf(op.getWeights())) != Shape{n.weightCount()})
    return op.emitOpError() << "needs " << n.weightCount() << " weights";
  for (const Value cell : cells)
    if (op.getKind() == Cell::Lstm
            ? !cell || cell.getType() != op.getHidden().getType()
            : cell != nullptr)
      return op.emitOpError(
          "has cells like its state exactly if it is an LSTM");
  return success();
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

/// An upper bound on what cudnnGetRNNTempSpaceSizes gives in cuDNN 9.19. Per
/// direction, that is a copy of the weights, buffers over the steps, and room
/// for cuBLASLt, which is 8 MiB there.
template <typename Op>
int64_t boundWorkspace(Op op, bool trains) {
  if (!op.getCudnn())
    return 0;
  const RecurrenceSizes n = sizesOf(op);
  const int64_t gates = n.gates() * n.units;
  int64_t perRow =
      n.steps * std::max(gates + 2 * n.units, 2 * n.features + n.units);
  if (n.directions == 1)
    perRow = std::max(
        std::min<int64_t>(n.steps, 256) * gates,
        trains ? n.steps * (n.units + std::max(n.units, n.features)) : 0);
  const int64_t elements =
      n.weightCount() + n.directions * n.batch * (perRow + 12 * n.units);
  return n.directions * 9 * kMiB +
         elements * typeOf(op.getInput()).getElementTypeBitWidth() / 8;
}

/// A product and an elementwise kernel per step, and a few around them.
template <typename Op>
int64_t countLaunches(Op op) {
  const RecurrenceSizes n = sizesOf(op);
  return op.getCudnn() ? n.directions * (2 * n.steps + 8) : 1;
}

template <typename Op>
double recurrenceFlops(Op op) {
  const RecurrenceSizes n = sizesOf(op);
  return 2.0 * static_cast<double>(n.steps * n.batch) *
         static_cast<double>(n.weightCount());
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
  if (!n.isInRange())
    fail("a recurrence ", describeRange());
  ShapedType type = typeOf(input);
  return b.make<RecurrenceOp>(
      type.clone({n.steps, n.batch, n.directions * n.units}),
      type.clone({n.batch, n.reservePerRow()}), cell ? cell.getType() : Type(),
      kind, input, weights, hidden, cell, false);
}

LogicalResult RecurrenceOp::verify() {
  if (failed(verifyRecurrence(*this, {getCell(), getLastCell()})))
    return failure();
  if (const int64_t steps = sizesOf(*this).steps;
      getCudnn() && steps > kMostCudnnSteps)
    return emitError() << "a recurrence has " << steps
                       << " steps, and cuDNN runs at most " << kMostCudnnSteps
                       << "; cut the sequences, or use --target=cpu";
  return success();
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

void RecurrenceOp::specialize(const Target &target) {
  // cuDNN adds a few hundred bytes, to align the parts of its reserve.
  constexpr int64_t kSpareElements = 1024;
  setCudnn(target.isGpu());
  const RecurrenceSizes n = sizesOf(*this);
  const int64_t width =
      n.reservePerRow() + (getCudnn() ? ceilDiv(kSpareElements, n.batch) : 0);
  getReserve().setType(getReserve().getType().clone(
      {n.batch, getReserve().use_empty() ? 1 : width}));
}

int64_t RecurrenceOp::getWorkspaceBytes() {
  return boundWorkspace(*this, /*trains=*/shapeOf(getReserve())[1] > 1);
}

int64_t RecurrenceOp::getLaunches() { return countLaunches(*this); }

int64_t RecurrenceOp::getLibraryBytes() { return kCudnnRecurrenceBytes; }

double RecurrenceOp::getFlops() { return recurrenceFlops(*this); }

LogicalResult RecurrenceGradOp::verify() {
  if (!llvm::equal(getOperands().take_front(3).getTypes(),
                   getResults().take_front(3).getTypes()) ||
      getOutput().getType() != getOutputGrad().getType() ||
      getCells().size() != (getCellGrad() ? 2 : 0))
    return emitOpError("needs each gradient to have its tensor's type");
  SmallVector<Value> cells(getCells());
  cells.push_back(getCellGrad());
  return verifyRecurrence(*this, cells);
}

SmallVector<LoopAxis> RecurrenceGradOp::getLoopAxes() {
  return batchAxisOf(*this);
}

bool RecurrenceGradOp::acceptsLayout(unsigned /*operand*/,
                                     const Layout &layout) {
  return isDenseAndAligned(layout);
}

bool RecurrenceGradOp::isRepeatable() { return false; }

void RecurrenceGradOp::specialize(const Target &target) {
  setCudnn(target.isGpu());
  setFrozen(getWeightsGrad().use_empty());
}

int64_t RecurrenceGradOp::getWorkspaceBytes() {
  return boundWorkspace(*this, /*trains=*/true);
}

int64_t RecurrenceGradOp::getLaunches() { return countLaunches(*this); }

double RecurrenceGradOp::getFlops() {
  return (getFrozen() ? 1 : 2) * recurrenceFlops(*this);
}

} // namespace memopt::graph
