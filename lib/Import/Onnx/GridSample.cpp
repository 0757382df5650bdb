// Sampling at positions that are data, and the grids for it.

#include "Decompositions.h"

using namespace mlir;

namespace memopt::import {
namespace {

using enum Function;

/// The cubic filter of Keys (1981), for distances up to 2.
Value weighCubic(graph::Builder &b, Value distance) {
  constexpr double kSlope = -0.75;
  const auto polynomial = [&](ArrayRef<double> coefficients) {
    Value sum = b.splat(coefficients[0], {}, b.getF32Type());
    for (const double coefficient : coefficients.drop_front())
      sum = b.add(b.mul(sum, distance), coefficient);
    return sum;
  };
  return b.map(Select,
               {b.le(distance, 1), polynomial({kSlope + 2, -kSlope - 3, 0, 1}),
                polynomial({kSlope, -5 * kSlope, 8 * kSlope, -4 * kSlope})});
}

/// Each axis of the image adds an axis of taps to the points.
Value lowerGridSample(const Node &n) {
  graph::Builder &b = n.b;
  const Value image = n.floatInput(0);
  const Value grid = n.floatInput(1);
  const int64_t rank = rankOf(image) - 2;
  if (rank < 1 || rankOf(grid) != rank + 2 || shapeOf(grid).back() != rank ||
      shapeOf(grid)[0] != shapeOf(image)[0])
    fail("a grid of shape ", describeShape(shapeOf(grid)),
         " does not suit an image of shape ", describeShape(shapeOf(image)));
  const int64_t taps = std::array{2, 2, 1, 4, 4}.at(
      n.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}));
  const size_t padding =
      n.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool alignsCorners = n.integer("align_corners", 0) != 0;
  const Border border = padding < 2     ? Border::Edge
                        : alignsCorners ? Border::Reflect
                                        : Border::Mirror;

  const int64_t batch = shapeOf(image)[0];
  const int64_t channels = shapeOf(image)[1];
  Shape points(rank + 2, 1);
  points[0] = batch;
  points[1] = countOf(grid) / (batch * rank);
  Value rows = b.positions(points, 0);
  Value weights = b.splat(1, points, b.getF32Type());
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t size = shapeOf(image)[axis + 2];
    const Value unit = b.add(
        b.reshape(b.slice(grid, rank + 1, rank - 1 - axis, 1), points), 1);
    const Value x = alignsCorners ? b.mul(b.mul(unit, 0.5), size - 1)
                                  : b.mul(b.sub(b.mul(unit, size), 1), 0.5);
    Value at = b.map(taps == 1 ? RoundEven : Floor, {x});
    if (taps > 1) {
      Shape line(rank + 2, 1);
      line[axis + 2] = taps;
      const Value offsets = b.sub(b.iota(line), taps / 2 - 1);
      at = b.add(at, offsets);
      // Unlike abs, this has a slope where a point lies on a pixel.
      const Value distance =
          b.map(Select, {b.le(offsets, 0), b.sub(x, at), b.sub(at, x)});
      weights = b.mul(weights,
                      taps == 2 ? b.sub(1, distance) : weighCubic(b, distance));
    }
    const Value index = b.cast(at, b.getI64Type());
    const Value folded = foldIndex(b, index, size, border);
    if (padding == 0)
      weights = b.select(b.eq(folded, index), weights, 0);
    rows = b.add(b.mul(rows, size), folded);
  }

  const int64_t pixels = countOf(image) / (batch * channels);
  const Value table =
      b.reshape(b.swapAxes(b.reshape(image, {batch, channels, pixels}), 1, 2),
                {batch * pixels, channels});
  const Shape byTap = {batch, points[1], countOf(rows) / (batch * points[1])};
  const Value terms = n.map(Mul, {b.gather(table, b.reshape(rows, byTap), 0),
                                  insertAxis(b, b.reshape(weights, byTap), 3)});
  Shape shape(shapeOf(grid).drop_back());
  shape.insert(shape.begin() + 1, channels);
  return b.reshape(
      b.transpose(b.reduce(Reduction::Sum, terms, 2), {0, 3, 1, 2}), shape);
}

Value lowerAffineGrid(const Node &n) {
  graph::Builder &b = n.b;
  const Value theta = n.floatInput(0);
  const Shape size = n.integersInput(1);
  const int64_t rank = std::ssize(size) - 2;
  if (rank < 1 || countElements(size) == 0 ||
      shapeOf(theta) != ArrayRef<int64_t>{size[0], rank, rank + 1})
    fail("matrices of shape ", describeShape(shapeOf(theta)),
         " do not suit an image of shape ", describeShape(size));
  Shape byRow(rank + 2, 1);
  byRow.front() = size[0];
  byRow.back() = rank;
  const auto column = [&](int64_t index) {
    return b.reshape(b.slice(theta, 2, index, 1), byRow);
  };
  Value grid = column(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t length = size[axis + 2];
    Shape line(rank + 2, 1);
    line[axis + 1] = length;
    const Value doubled =
        b.cast(b.sub(b.mul(b.iota(line), 2), length - 1), b.getF32Type());
    const Value x = b.div(
        doubled, std::max<int64_t>(
                     n.integer("align_corners", 0) ? length - 1 : length, 1));
    grid = b.add(grid, b.mul(x, column(rank - 1 - axis)));
  }
  return grid;
}

} // namespace

void addGridSampleLowerings(Lowerings &to) {
  to["AffineGrid"] = lowerAffineGrid;
  to["GridSample"] = lowerGridSample;
}

} // namespace memopt::import
