// Padding, and other ops that move elements within images and sequences.

#include "Decompositions.h"

using namespace mlir;

namespace memopt::import {
namespace {

/// Negative amounts cut.
Value padAxis(graph::Builder &b, Value input, int64_t axis, int64_t before,
              int64_t after, std::optional<Border> border, Number fill) {
  const int64_t size = shapeOf(input)[axis];
  const int64_t cutFront = -std::clamp<int64_t>(before, -size, 0);
  const int64_t kept = size - cutFront + std::clamp<int64_t>(after, -size, 0);
  if (kept <= 0)
    fail("it removes all of axis ", axis);
  const int64_t length = checkedSum(checkedSum(size, before), after);
  checkShape(length);
  input = b.slice(input, axis, cutFront, kept);
  if (!border || length == kept)
    return b.pad(input, axis, before, after, fill);
  const Value positions = b.sub(b.iota(length), std::max<int64_t>(before, 0));
  return b.gather(input, foldIndex(b, positions, kept, *border), axis);
}

Value lowerPad(const Node &n) {
  graph::Builder &b = n.b;
  const size_t mode = n.choice("mode", {"constant", "edge", "reflect", "wrap"});
  const auto border =
      mode == 0 ? std::nullopt : std::optional(static_cast<Border>(mode - 1));
  const Value input = n.input(0);
  const Shape pads = n.integers("pads", 1);
  const Shape axes =
      n.hasInput(3) ? n.axes(3, rankOf(input)) : axesUpTo(rankOf(input));
  if (pads.size() != 2 * axes.size())
    fail("it needs two amounts for each axis");
  const auto pad = [&](Value value, Number fill) {
    for (const auto [index, axis] : llvm::enumerate(axes))
      value = padAxis(b, value, axis, pads[index], pads[index + axes.size()],
                      border, fill);
    return value;
  };
  const Value fill = n.hasInput(2) ? n.inputOrEmpty(2) : nullptr;
  if (!fill || border)
    return pad(input, n.real("value", 0));
  if (countOf(fill) != 1 || n.scope.evaluator.evaluate(fill))
    return pad(input, n.scalarInput(2, 0));
  const Value isInside = pad(b.splat(1, shapeOf(input), b.getI1Type()), 0);
  return n.map(Function::Select,
               {isInside, pad(input, 0), b.reshape(fill, {})});
}

Value lowerCenterCropPad(const Node &n) {
  Value result = n.input(0);
  const Shape sizes = n.integersInput(1);
  const Shape axes = n.attribute("axes") ? n.axes(2, rankOf(result))
                                         : axesUpTo(rankOf(result));
  if (sizes.size() != axes.size() || countElements(sizes) == 0)
    fail("it needs a positive size for each axis");
  for (const auto [axis, size] : llvm::zip(axes, sizes)) {
    const int64_t growth = size - shapeOf(result)[axis];
    result = padAxis(n.b, result, axis, growth / 2, growth - growth / 2,
                     std::nullopt, 0);
  }
  return result;
}

Value lowerBlockMove(const Node &n, bool toSpace) {
  const ArrayRef<int64_t> s = shapeOf(n.input(0));
  const int64_t block = n.integer("blocksize", 0);
  const int64_t area = block > 0 ? checkedProduct(block, block) : 0;
  if (s.size() != 4 || area == 0 ||
      (toSpace ? s[1] % area : s[2] % block + s[3] % block) != 0)
    fail("the shape ", describeShape(s), " does not divide into blocks of ",
         block);
  const bool depthIsOuter = n.choice("mode", {"DCR", "CRD"}) == 1;
  const auto move = [&](const Shape &apart, const Shape &order,
                        const Shape &joined) {
    return n.b.reshape(n.b.transpose(n.b.reshape(n.input(0), apart), order),
                       joined);
  };
  if (!toSpace)
    return move({s[0], s[1], s[2] / block, block, s[3] / block, block},
                depthIsOuter ? Shape{0, 1, 3, 5, 2, 4}
                             : Shape{0, 3, 5, 1, 2, 4},
                {s[0], s[1] * area, s[2] / block, s[3] / block});
  const Shape joined = {s[0], s[1] / area, s[2] * block, s[3] * block};
  return depthIsOuter ? move({s[0], joined[1], block, block, s[2], s[3]},
                             {0, 1, 4, 2, 5, 3}, joined)
                      : move({s[0], block, block, joined[1], s[2], s[3]},
                             {0, 3, 4, 1, 5, 2}, joined);
}

Value lowerReverseSequence(const Node &n) {
  graph::Builder &b = n.b;
  const ArrayRef<int64_t> shape = shapeOf(n.input(0));
  const int64_t time = n.integer("time_axis", 0);
  const int64_t batch = n.integer("batch_axis", 1);
  if (shape.size() < 2 || time < 0 || time > 1 || batch != 1 - time)
    fail("its time and its batch must be the first two axes");
  Shape byRow(shape.size(), 1);
  byRow[batch] = shape[batch];
  const Value lengths =
      b.reshape(n.broadcast(n.indexInput(1), shape[batch]), byRow);
  const Value steps = b.positions(shape, time);
  const Value mirrored = b.sub(b.sub(lengths, 1), steps);
  return gatherElements(n, n.input(0),
                        b.select(b.le(0, mirrored), mirrored, steps), time);
}

} // namespace

Value foldIndex(graph::Builder &b, Value index, int64_t size, Border border) {
  using enum Function;
  if (border == Border::Edge || size == 1)
    return b.map(Min, {b.map(Max, {index, 0}), size - 1});
  const int64_t period = border == Border::Wrap     ? size
                         : border == Border::Mirror ? 2 * size
                                                    : 2 * size - 2;
  index = b.map(Rem, {b.add(b.map(Rem, {index, period}), period), period});
  if (border == Border::Wrap)
    return index;
  return b.map(
      Min,
      {index, b.sub(border == Border::Mirror ? period - 1 : period, index)});
}

void addRearrangementLowerings(Lowerings &to) {
  to["CenterCropPad"] = lowerCenterCropPad;
  to["DepthToSpace"] = [](const Node &n) { return lowerBlockMove(n, true); };
  to["Pad"] = lowerPad;
  to["ReverseSequence"] = lowerReverseSequence;
  to["SpaceToDepth"] = [](const Node &n) { return lowerBlockMove(n, false); };
}

} // namespace memopt::import
