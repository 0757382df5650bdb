#include "Images.h"

using namespace mlir;

namespace memopt::import {
namespace {

Windows poolWindows(const Node &n) {
  if (rankOf(n.input(0)) < 3 || rankOf(n.input(0)) > 5)
    fail("its input must have one to three spatial axes");
  return {n, n.integers("kernel_shape")};
}

/// A mean, or with a type for its choices a maximum. Its channels are last.
graph::PoolOp buildPool(const Node &n, Windows &windows, Value input,
                        Type choice = {}) {
  const Shape shape =
      windows.place(shapeOf(input)[1], n.integer("ceil_mode", 0) != 0);
  return n.b.make<graph::PoolOp>(
      typeOf(input).clone(shape),
      choice ? graph::Builder::tensor(shape, choice) : Type(),
      toChannelsLast(n.b, input), windows.taps, windows.strides,
      windows.dilations, windows.before);
}

/// Each maximum's position in the whole input.
Value buildIndices(const Node &n, const Windows &windows, Value choices) {
  graph::Builder &b = n.b;
  const ArrayRef<int64_t> shape = shapeOf(choices);
  const bool isColumnMajor = n.integer("storage_order", 0) != 0;
  const ArrayRef<int64_t> sizes = windows.sizes;
  const Value plane = b.add(b.mul(b.positions(shape, 0), shape.back()),
                            b.positions(shape, windows.rank() + 1));
  Value indices = b.mul(plane, productOf(sizes));
  Value taps = b.cast(choices, b.getI64Type());
  for (int64_t axis = windows.rank(); axis-- > 0;) {
    const Value tap = b.map(Function::Rem, {taps, windows.taps[axis]});
    taps = b.div(taps, windows.taps[axis]);
    const Value start =
        b.sub(b.mul(b.positions(shape, axis + 1), windows.strides[axis]),
              windows.before[axis]);
    const Value position = b.add(start, b.mul(tap, windows.dilations[axis]));
    indices = b.add(
        indices,
        b.mul(position, productOf(isColumnMajor ? sizes.take_front(axis)
                                                : sizes.drop_front(axis + 1))));
  }
  return toChannelsSecond(b, indices);
}

Value lowerMaxPool(const Node &n) {
  graph::Builder &b = n.b;
  Windows windows = poolWindows(n);
  const Type element = elementOf(n.input(0));
  if (!isFloat(n.input(0)) && element.getIntOrFloatBitWidth() > 16)
    fail("integers of more than 16 bits are not supported");
  graph::PoolOp pool =
      buildPool(n, windows, b.cast(n.input(0), b.getF32Type()),
                b.getIntegerType(productOf(windows.taps) <= 128 ? 8 : 32));
  if (n.hasOutput(1))
    n.setOutput(1, buildIndices(n, windows, pool.getChoices()));
  return toChannelsSecond(b, b.cast(pool.getOutput(), element));
}

/// The op divides by the whole window. This makes that the taps which count.
Value lowerAveragePool(const Node &n) {
  Windows windows = poolWindows(n);
  Value means = buildPool(n, windows, n.floatInput(0)).getOutput();
  const bool countsPadding = n.integer("count_include_pad", 0) != 0;
  for (int64_t axis = 0; axis < windows.rank(); ++axis) {
    const int64_t first = countsPadding ? -windows.before[axis] : 0;
    const int64_t end =
        windows.sizes[axis] + (countsPadding ? windows.after[axis] : 0);
    Shape shape(rankOf(means), 1);
    shape[axis + 1] = shapeOf(means)[axis + 1];
    if (shape[axis + 1] > limits::kFoldedElements)
      fail("it has more windows along an axis than the limit of ",
           limits::kFoldedElements);
    const int64_t taps = windows.taps[axis];
    Numbers factors;
    for (int64_t window = 0; window < shape[axis + 1]; ++window) {
      const auto countTapsBefore = [&](int64_t position) {
        const int64_t distance =
            position + windows.before[axis] - window * windows.strides[axis];
        return std::clamp<int64_t>(ceilDiv(distance, windows.dilations[axis]),
                                   0, taps);
      };
      factors.push_back(static_cast<Number>(taps) /
                        (countTapsBefore(end) - countTapsBefore(first)));
    }
    means = n.b.mul(means, n.constant(factors, shape, elementOf(means)));
  }
  return toChannelsSecond(n.b, means);
}

/// `sum` adds up the powers.
Value buildLpNorm(const Node &n, function_ref<Value(Value)> sum) {
  const auto p = static_cast<double>(n.integer("p", 2));
  if (p <= 0)
    fail("its attribute p must be positive");
  const Value sums =
      sum(n.b.map(Function::Pow, {n.map(Function::Abs, n.floatInput(0)), p}));
  // The norm of zeros has gradient 0, where the root's would be 0 / 0.
  const Value isZero = n.b.eq(sums, 0);
  return n.b.select(
      isZero, 0, n.b.map(Function::Pow, {n.b.select(isZero, 1, sums), 1 / p}));
}

Value lowerLpPool(const Node &n) {
  Windows windows = poolWindows(n);
  return buildLpNorm(n, [&](Value powers) {
    const Value means = buildPool(n, windows, powers).getOutput();
    return toChannelsSecond(n.b, n.b.mul(means, productOf(windows.taps)));
  });
}

Value reducePositions(const Node &n, Reduction kind, Value input) {
  imageInput(n, 3, INT64_MAX);
  return n.b.reduce(kind, input,
                    llvm::to_vector<4>(llvm::seq<int64_t>(2, rankOf(input))));
}

} // namespace

void addPoolLowerings(Lowerings &to) {
  to["MaxPool"] = lowerMaxPool;
  to["AveragePool"] = lowerAveragePool;
  to["LpPool"] = lowerLpPool;
  to["GlobalMaxPool"] = [](const Node &n) {
    return reducePositions(n, Reduction::Max, n.input(0));
  };
  to["GlobalAveragePool"] = [](const Node &n) {
    const Value sums = reducePositions(n, Reduction::Sum, n.input(0));
    return n.b.div(sums, countOf(n.input(0)) / countOf(sums));
  };
  to["GlobalLpPool"] = [](const Node &n) {
    return buildLpNorm(n, [&](Value powers) {
      return reducePositions(n, Reduction::Sum, powers);
    });
  };
}

} // namespace memopt::import
