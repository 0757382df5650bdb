#include "TokenAxes.h"

#include "Transforms/LoopBuilder.h"

using namespace mlir;

namespace memopt {

using namespace graph;

std::optional<Index> Index::locate(ArrayRef<int64_t> shape, int64_t outer,
                                   int64_t size) {
  if (size == 1)
    return Index();
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const int64_t earlier = productOf(shape.take_front(axis));
    if (outer % earlier == 0 && earlier * shape[axis] % (outer * size) == 0)
      return Index{axis, outer / earlier, size};
  }
  return std::nullopt;
}

Shape TokenAxes::shrink(ArrayRef<int64_t> shape) const {
  Shape shrunk(shape);
  for (const Index &index : {row, position})
    if (index.exists())
      shrunk[index.axis] /= index.size;
  return shrunk;
}

std::optional<TokenAxes> TokenAxes::reshape(ArrayRef<int64_t> from,
                                            ArrayRef<int64_t> to) const {
  const auto rows = Index::locate(to, row.countOuter(from), row.size);
  const auto positions =
      Index::locate(to, position.countOuter(from), position.size);
  if (!rows || !positions)
    return std::nullopt;
  return TokenAxes{*rows, *positions};
}

std::optional<std::vector<TokenAxes>> TokenAxes::trace(Operation *op) const {
  std::vector<TokenAxes> operands(op->getNumOperands());
  for (const auto field : {&TokenAxes::row, &TokenAxes::position}) {
    const Index &index = this->*field;
    if (!index.exists())
      continue;
    const std::optional<LoopAxis> cut =
        findLoopAxis(op, index.before * index.size, [&](const LoopAxis &each) {
          return each.results[0] == index.axis;
        });
    if (!cut)
      return std::nullopt;
    for (auto [axes, axis] : llvm::zip(operands, cut->operands))
      axes.*field = index.moveTo(axis);
  }
  return operands;
}

} // namespace memopt
