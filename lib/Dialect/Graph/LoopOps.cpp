#include "memopt/Dialect/Graph/Ops.h"

using namespace mlir;

namespace memopt::graph {

LogicalResult LoopOp::verifyRegions() {
  if (getCount() <= 0 || getSums() < 0 || getSums() > getNumResults())
    return emitOpError("needs a positive count, and a result for each sum");
  SmallVector<Type> arguments(getInputs().getTypes());
  llvm::append_range(arguments, getOutputs().take_front(getSums()).getTypes());
  auto next = dyn_cast<NextOp>(getBody()->getTerminator());
  if (!llvm::equal(arguments, getBody()->getArgumentTypes()) || !next ||
      next.getNumOperands() != getNumResults())
    return emitOpError("needs an argument for each operand and sum, and a next "
                       "value for each result");
  for (const auto [result, value] : llvm::zip(getOutputs(), next.getValues())) {
    const int64_t parts = result.getResultNumber() < getSums() ? 1 : getCount();
    if (elementOf(result) != elementOf(value) || countOf(result) % parts != 0 ||
        countOf(result) / parts != countOf(value))
      return emitOpError("has a result that its turns do not make");
  }
  return success();
}

bool LoopOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return layout.coversRoot();
}

LogicalResult PartOp::verify() {
  return verifyRun(*this, getAxis(),
                   (*this)->getParentOfType<LoopOp>().getCount(),
                   "the loop's count");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the interface's form
std::optional<Layout> PartOp::applyTo(Layout source) {
  const int64_t count =
      shapeOf(getSource())[getAxis()] / getType().getDimSize(getAxis());
  return source.takeRun(getAxis(), count, &Layout::step);
}

int64_t LoopOp::countSteps() { return getCount(); }

bool EmitOp::isRepeatable() { return false; }

} // namespace memopt::graph
