#include "kernels/sort/Contract.h"
#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {

/// Positions have no gradient.
void SortOp::differentiate(Builder &, Value, Cotangents &) {}

SmallVector<LoopAxis> SortOp::getLoopAxes() {
  return matchingAxes(
      *this, [&](int64_t axis) { return axis + 1 < rankOf(getKeys()); });
}

std::optional<Numbers> SortOp::evaluate(ArrayRef<const Numbers *> operands) {
  std::vector<int64_t> order(getType().getShape().back());
  Numbers numbers;
  while (numbers.size() < operands[0]->size()) {
    sortPositions(&(*operands[0])[numbers.size()], order, getDescending());
    llvm::append_range(numbers, order);
  }
  return numbers;
}

} // namespace memopt::graph
