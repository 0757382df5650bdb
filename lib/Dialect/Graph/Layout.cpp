#include "memopt/Dialect/Graph/Constants.h"
#include "memopt/Dialect/Graph/Ops.h"

#include <numeric>

using namespace mlir;

namespace memopt::graph {

Factors mergeFactors(ArrayRef<Factor> factors) {
  Factors merged;
  for (const Factor &factor : factors) {
    if (factor.size == 1)
      continue;
    if (!merged.empty() && merged.back().stride == factor.size * factor.stride)
      merged.back() = {merged.back().size * factor.size, factor.stride};
    else
      merged.push_back(factor);
  }
  return merged;
}

Layout Layout::dense(Value root) {
  Layout layout{root};
  int64_t stride = countOf(root);
  for (const int64_t size : shapeOf(root)) {
    stride /= size;
    layout.axes.push_back(mergeFactors({{size, stride}}));
  }
  return layout;
}

int64_t Layout::offsetDivisor() const {
  return std::gcd(offset, std::gcd(step, rankStep));
}

std::optional<Layout> Layout::takeRun(int64_t axis, int64_t count,
                                      int64_t Layout::*stride) const {
  Layout run = *this;
  Factors &factors = run.axes[axis];
  if (count == 1)
    return run;
  if (factors[0].size % count != 0)
    return std::nullopt;
  factors[0].size /= count;
  run.*stride += factors[0].size * factors[0].stride;
  factors = mergeFactors(factors);
  return run;
}

Factors Layout::flatten() const {
  SmallVector<Factor> all;
  for (const Factors &axis : axes)
    llvm::append_range(all, axis);
  return mergeFactors(all);
}

bool Layout::isDense() const {
  const Factors factors = flatten();
  return factors.empty() || (factors.size() == 1 && factors[0].stride == 1);
}

bool Layout::coversRoot() const {
  return offsetDivisor() == 0 && flatten() == dense(root).flatten();
}

bool Layout::variesAlong(int64_t axis) const {
  return llvm::any_of(axes[axis],
                      [](const Factor &factor) { return factor.stride != 0; });
}

std::optional<Shape> Layout::strides() const {
  Shape result;
  for (const Factors &axis : axes) {
    if (axis.size() > 1)
      return std::nullopt;
    result.push_back(axis.empty() ? 0 : axis[0].stride);
  }
  return result;
}

Layout layoutOf(Value value) {
  if (auto view = value.getDefiningOp<ViewLike>())
    return view.applyTo(layoutOf(view->getOperand(0)))
        .value_or(Layout::dense(value));
  Layout layout = Layout::dense(value);
  if (splatOf(value))
    for (Factors &axis : layout.axes)
      for (Factor &factor : axis)
        factor.stride = 0;
  return layout;
}

Value sourceOf(Value value) {
  while (auto view = value.getDefiningOp<ViewLike>())
    value = view->getOperand(0);
  return value;
}

bool hasAlignedRows(const Layout &layout) {
  const std::optional<Shape> strides = layout.strides();
  return strides && strides->back() == 1 && strides->front() % 8 == 0 &&
         layout.offsetDivisor() % 8 == 0;
}

} // namespace memopt::graph
