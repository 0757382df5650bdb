// Normalizations and losses.

#include "Decompositions.h"

using namespace mlir;

namespace memopt::import {
namespace {

/// Before opset 13, all axes from `axis` on count as one.
Value overAxis(const Node &n, function_ref<Value(Value, int64_t)> build) {
  const ArrayRef<int64_t> shape = shapeOf(n.floatInput(0));
  if (n.opset() >= 13)
    return build(n.input(0), n.axis(-1, std::ssize(shape)));
  const int64_t axis = n.axis(1, std::ssize(shape));
  Shape rows(shape.take_front(axis));
  rows.push_back(productOf(shape.drop_front(axis)));
  return n.b.reshape(build(n.b.reshape(n.input(0), rows), axis), shape);
}

Value lowerSoftmax(const Node &n, bool log) {
  return overAxis(n, [&](Value input, int64_t axis) {
    return n.rounds() && !log ? buildRoundedSoftmax(n, input, axis)
                              : buildSoftmax(n.b, input, axis, log);
  });
}

Value lowerHardmax(const Node &n) {
  graph::Builder &b = n.b;
  return overAxis(n, [&](Value input, int64_t axis) {
    const Value positions = b.positions(shapeOf(input), axis);
    const Value wins = b.eq(input, b.reduce(Reduction::Max, input, axis));
    const Value first =
        b.reduce(Reduction::Min, b.select(wins, positions, INT64_MAX), axis);
    return b.cast(b.eq(positions, first), b.getF32Type());
  });
}

Value averageOver(graph::Builder &b, Value terms, ArrayRef<int64_t> axes) {
  const Value sums = b.reduce(Reduction::Sum, terms, axes);
  return b.div(sums, countOf(terms) / countOf(sums));
}

void setStatistics(const Node &n, int64_t firstAxis) {
  graph::Builder &b = n.b;
  const Shape axes =
      llvm::to_vector<4>(llvm::seq(firstAxis, rankOf(n.input(0))));
  const Value mean = averageOver(b, n.input(0), axes);
  const Value centred = b.sub(n.input(0), mean);
  const Value variance = averageOver(b, b.mul(centred, centred), axes);
  n.setOutput(1, mean);
  n.setOutput(2,
              n.map(Function::Rsqrt, b.add(variance, n.real("epsilon", 1e-5))));
}

Value lowerMeanVarianceNorm(const Node &n) {
  graph::Builder &b = n.b;
  const Value input = n.floatInput(0);
  const Shape axes = n.attribute("axes")
                         ? n.axes(1, rankOf(input))
                         : Shape{0, 2, normalizeAxis(3, rankOf(input))};
  const Value centred = b.sub(input, averageOver(b, input, axes));
  const Value variance = averageOver(b, b.mul(centred, centred), axes);
  return b.div(centred, b.add(buildNormRoot(b, variance), 1e-9));
}

Value lowerLpNorm(const Node &n) {
  graph::Builder &b = n.b;
  const Value x = n.floatInput(0);
  const int64_t axis = n.axis(-1, rankOf(x));
  const int64_t order = n.integer("p", 2);
  if (order != 1 && order != 2)
    fail("its p must be 1 or 2");
  const Value norm =
      order == 1
          ? b.reduce(Reduction::Sum, n.map(Function::Abs, x), axis)
          : buildNormRoot(b, b.reduce(Reduction::Sum, b.mul(x, x), axis));
  return b.div(x, b.select(b.eq(norm, 0), 1, norm));
}

Value lowerLocalResponseNorm(const Node &n) {
  graph::Builder &b = n.b;
  const Value x = n.floatInput(0);
  const int64_t size = n.integer("size", 0);
  if (rankOf(x) < 2 || size <= 0)
    fail("it needs an axis of channels and a positive size");
  const int64_t channels = shapeOf(x)[1];
  const int64_t before = std::min((size - 1) / 2, channels);
  const int64_t after = std::min(size / 2, channels);
  const Value squares = b.pad(b.mul(x, x), 1, before, after, 0);
  Value sums = b.slice(squares, 1, 0, channels);
  for (int64_t start = 1; start <= before + after; ++start)
    sums = b.add(sums, b.slice(squares, 1, start, channels));
  const double weight = n.real("alpha", 1e-4) / static_cast<double>(size);
  const Value base = b.add(b.mul(sums, weight), n.real("bias", 1));
  return b.div(x, b.map(Function::Pow, {base, n.real("beta", 0.75)}));
}

Value lowerNorm(const Node &n, bool rms) {
  const ArrayRef<int64_t> shape = shapeOf(n.floatInput(0));
  const int64_t axis = n.axis(-1, std::ssize(shape));
  if (!rms && (n.hasOutput(1) || n.hasOutput(2)))
    setStatistics(n, axis);
  Shape rows(shape.take_front(axis));
  rows.push_back(productOf(shape.drop_front(axis)));
  const auto asRows = [&](int index) -> Value {
    if (!n.hasInput(index))
      return nullptr;
    return n.b.reshape(n.broadcast(n.floatInput(index), shape), rows);
  };
  const Value input = asRows(0);
  const Value scale = asRows(1);
  const Value shift = asRows(2);
  return n.b.reshape(
      n.b.layerNorm(input, scale, shift, n.real("epsilon", 1e-5), rms), shape);
}

/// The two losses over scores of [batch, class, ...].
Value lowerClassLoss(const Node &n, bool takesLogits) {
  graph::Builder &b = n.b;
  const Value labels = n.indexInput(1);
  const int64_t last = rankOf(n.floatInput(0)) - 1;
  if (last < 1)
    fail("its scores need a batch axis and a class axis");
  Shape order = llvm::to_vector<4>(llvm::seq(last + 1));
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const Value scores = b.transpose(n.input(0), order);
  if (shapeOf(scores).drop_back() != shapeOf(labels))
    fail("scores of shape ", describeShape(shapeOf(n.input(0))),
         " do not suit labels of shape ", describeShape(shapeOf(labels)));

  // No real label is negative, so PyTorch's default is harmless here.
  const int64_t ignored = n.integer("ignore_index", -100);
  Value weights = b.cast(b.ne(labels, ignored), b.getF32Type());
  Value losses;
  if (takesLogits) {
    losses = b.crossEntropy(scores, labels, ignored);
    if (n.hasOutput(1))
      n.setOutput(1, buildSoftmax(b, n.input(0), 1, /*log=*/true));
  } else if (auto softmax = scores.getDefiningOp<graph::SoftmaxOp>();
             softmax && softmax.getLog()) {
    losses = b.crossEntropy(softmax.getInput(), labels, ignored);
  } else {
    Shape column(shapeOf(labels));
    column.push_back(1);
    const Value classes = b.positions(shapeOf(scores), last);
    const Value picked = b.reduceRows(
        Reduction::Sum,
        b.select(b.eq(classes, b.reshape(labels, column)), scores, 0));
    losses =
        b.select(weights, b.mul(b.reshape(picked, shapeOf(labels)), -1), 0);
  }
  if (n.hasInput(2)) {
    const Value perClass = n.broadcast(n.floatInput(2), shapeOf(scores).back());
    weights =
        b.mul(b.gather(perClass, b.select(weights, labels, 0), 0), weights);
    losses = b.mul(losses, weights);
  }
  const std::string reduction = n.text("reduction", "mean");
  if (reduction == "none")
    return losses;
  return reduction == "sum" ? b.sumAll(losses) : b.meanLoss(losses, weights);
}

} // namespace

Value buildSoftmax(graph::Builder &b, Value input, int64_t axis, bool log) {
  const int64_t last = rankOf(input) - 1;
  const Value rows = b.swapAxes(input, axis, last);
  return b.swapAxes(b.make<graph::SoftmaxOp>(rows.getType(), rows, log), axis,
                    last);
}

Value buildRoundedSoftmax(const Node &n, Value input, int64_t axis) {
  graph::Builder &b = n.b;
  const Value shifted = b.sub(input, b.reduce(Reduction::Max, input, axis));
  const Value terms = n.round(b.exp(n.round(shifted)));
  return n.round(b.div(terms, n.round(b.reduce(Reduction::Sum, terms, axis))));
}

void addLayerLowerings(Lowerings &to) {
  to["Hardmax"] = lowerHardmax;
  to["LRN"] = lowerLocalResponseNorm;
  to["LpNormalization"] = lowerLpNorm;
  to["MeanVarianceNormalization"] = lowerMeanVarianceNorm;
  to["Softmax"] = [](const Node &n) { return lowerSoftmax(n, false); };
  to["LogSoftmax"] = [](const Node &n) { return lowerSoftmax(n, true); };
  to["LayerNormalization"] = [](const Node &n) { return lowerNorm(n, false); };
  to["RMSNormalization"] = [](const Node &n) { return lowerNorm(n, true); };
  to["SoftmaxCrossEntropyLoss"] = [](const Node &n) {
    return lowerClassLoss(n, true);
  };
  to["NegativeLogLikelihoodLoss"] = [](const Node &n) {
    return lowerClassLoss(n, false);
  };
}

} // namespace memopt::import
