#include "memopt/Dialect/Graph/Builder.h"

#include <numeric>

using namespace mlir;

namespace memopt::graph {

LogicalResult ReshapeOp::verify() {
  if (countOf(getSource()) != countOf(getResult()))
    return emitOpError("must keep the number of elements");
  return success();
}

std::optional<Layout> ReshapeOp::applyTo(Layout source) {
  Factors left = source.flatten();
  source.axes.assign(rankOf(getResult()), {});
  for (int64_t axis = rankOf(getResult()); axis-- > 0;) {
    for (int64_t wanted = getType().getDimSize(axis); wanted > 1;) {
      Factor taken = left.pop_back_val();
      if (wanted % taken.size != 0) {
        if (taken.size % wanted != 0)
          return std::nullopt;
        left.push_back({taken.size / wanted, taken.stride * wanted});
        taken.size = wanted;
      }
      wanted /= taken.size;
      source.axes[axis].insert(source.axes[axis].begin(), taken);
    }
  }
  return source;
}

void ReshapeOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getSource(),
          [&] { return b.reshape(cotangent, shapeOf(getSource())); });
}

/// Two axes can be cut together when as many elements come before each, as the
/// batch of [batch, length, width] and the rows of [batch * length, width].
SmallVector<LoopAxis> ReshapeOp::getLoopAxes() {
  const ArrayRef<int64_t> from = shapeOf(getSource());
  const ArrayRef<int64_t> to = shapeOf(getResult());
  SmallVector<LoopAxis> axes;
  for (int64_t in = 0; in < std::ssize(from); ++in)
    for (int64_t out = 0; out < std::ssize(to); ++out)
      if (const int64_t extent = std::gcd(from[in], to[out]);
          extent > 1 &&
          productOf(from.take_front(in)) == productOf(to.take_front(out)))
        axes.push_back({{in}, {out}, extent});
  return axes;
}

LogicalResult TransposeOp::verify() {
  const ArrayRef<int64_t> permutation = getPermutation();
  const auto axes = llvm::seq<int64_t>(rankOf(getSource()));
  if (!std::is_permutation(permutation.begin(), permutation.end(), axes.begin(),
                           axes.end()))
    return emitOpError("needs a permutation of the source's axes");
  const auto sizeOfAxis = [&](int64_t axis) {
    return shapeOf(getSource())[axis];
  };
  if (!llvm::equal(llvm::map_range(permutation, sizeOfAxis),
                   getType().getShape()))
    return emitOpError("must have the source's shape, permuted");
  return success();
}

std::optional<Layout> TransposeOp::applyTo(Layout source) {
  Layout result{source.root, source.offset, {}, source.step, source.rankStep};
  for (const int64_t axis : getPermutation())
    result.axes.push_back(source.axes[axis]);
  return result;
}

void TransposeOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  Shape inverse(getPermutation().size());
  for (const auto [to, from] : llvm::enumerate(getPermutation()))
    inverse[from] = static_cast<int64_t>(to);
  out.add(getSource(), [&] { return b.transpose(cotangent, inverse); });
}

SmallVector<LoopAxis> TransposeOp::getLoopAxes() {
  auto axes = matchingAxes(*this, [](int64_t) { return true; });
  for (LoopAxis &axis : axes)
    axis.operands[0] = getPermutation()[axis.results[0]];
  return axes;
}

LogicalResult BroadcastOp::verify() {
  const ArrayRef<int64_t> shape = getType().getShape();
  if (rankOf(getSource()) != std::ssize(shape) ||
      broadcastShapes(shapeOf(getSource()), shape) != Shape(shape))
    return emitOpError("can only enlarge axes of size 1");
  return success();
}

std::optional<Layout> BroadcastOp::applyTo(Layout source) {
  for (auto [axis, size] : llvm::zip(source.axes, getType().getShape()))
    if (axis.empty() && size > 1)
      axis.push_back({size, 0});
  return source;
}

void BroadcastOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  Shape repeated;
  for (int64_t axis = 0; axis < rankOf(getSource()); ++axis)
    if (shapeOf(getSource())[axis] == 1)
      repeated.push_back(axis);
  out.add(getSource(),
          [&] { return b.reduce(Reduction::Sum, cotangent, repeated); });
}

SmallVector<LoopAxis> BroadcastOp::getLoopAxes() {
  auto axes = matchingAxes(*this, [](int64_t) { return true; });
  for (LoopAxis &axis : axes)
    if (shapeOf(getSource())[axis.results[0]] == 1)
      axis.operands[0] = LoopAxis::kNone;
  return axes;
}

LogicalResult SliceOp::verify() {
  Shape shape(shapeOf(getSource()));
  const int64_t axis = getAxis();
  if (axis < 0 || axis >= std::ssize(shape) ||
      rankOf(getResult()) != std::ssize(shape))
    return emitOpError("needs an axis of both the source and the result");
  const int64_t length = getType().getDimSize(axis);
  if (getStart() < 0 || getStart() > shape[axis] - length)
    return emitOpError("reaches outside the source");
  shape[axis] = length;
  if (ArrayRef(shape) != getType().getShape())
    return emitOpError("must keep the other axes");
  return success();
}

std::optional<Layout> SliceOp::applyTo(Layout source) {
  Factors &factors = source.axes[getAxis()];
  const int64_t length = getType().getDimSize(getAxis());
  int64_t start = getStart();
  int64_t inner = shapeOf(getSource())[getAxis()];
  while (!factors.empty()) {
    inner /= factors[0].size;
    source.offset += start / inner * factors[0].stride;
    start %= inner;
    if (start == 0 && length % inner == 0) {
      factors[0].size = length / inner;
      factors = mergeFactors(factors);
      break;
    }
    if (start + length > inner)
      return std::nullopt;
    factors.erase(factors.begin());
  }
  return source;
}

void SliceOp::differentiate(Builder & /*b*/, Value cotangent, Cotangents &out) {
  out.addPart(getSource(), getAxis(), getStart(), cotangent);
}

SmallVector<LoopAxis> SliceOp::getLoopAxes() {
  return matchingAxes(*this, [&](int64_t axis) { return axis != getAxis(); });
}

} // namespace memopt::graph
