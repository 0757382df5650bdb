// Reductions, normalizations and losses.

#include "Node.h"

using namespace mlir;

namespace memopt::import {
namespace {

Value dropAxes(const Node &n, Value reduced, ArrayRef<int64_t> axes) {
  Shape shape;
  for (int64_t axis = 0; axis < rankOf(reduced); ++axis)
    if (n.integer("keepdims", 1) || !llvm::is_contained(axes, axis))
      shape.push_back(shapeOf(reduced)[axis]);
  return n.b.reshape(reduced, shape);
}

Value lowerReduce(const Node &n, Reduction kind, Value terms,
                  bool averages = false) {
  Shape axes = n.axes(1, rankOf(terms));
  if (axes.empty() && !n.integer("noop_with_empty_axes", 0))
    axes = llvm::to_vector<4>(llvm::seq(rankOf(terms)));
  Value result = n.b.reduce(kind, terms, axes);
  if (averages)
    result = n.b.div(result, countOf(terms) / countOf(result));
  return dropAxes(n, result, axes);
}

Value lowerArgExtreme(const Node &n, Reduction kind) {
  const Value input = n.input(0);
  const int64_t axis = n.axis(0, rankOf(input));
  const bool takesLast = n.integer("select_last_index", 0) != 0;
  const Value wins = n.b.eq(input, n.b.reduce(kind, input, axis));
  const Value candidates = n.b.select(wins, n.b.positions(shapeOf(input), axis),
                                      takesLast ? 0 : shapeOf(input)[axis] - 1);
  return dropAxes(
      n,
      n.b.reduce(takesLast ? Reduction::Max : Reduction::Min, candidates, axis),
      axis);
}

Value lowerCumSum(const Node &n) {
  const int64_t last = rankOf(n.input(0)) - 1;
  const int64_t axis =
      normalizeAxis(static_cast<int64_t>(n.scalarInput(1, 0)), last + 1);
  Value rows = n.b.swapAxes(n.input(0), axis, last);
  const bool reverse = n.integer("reverse", 0) != 0;
  if (n.integer("exclusive", 0))
    rows = n.b.slice(n.b.pad(rows, last, !reverse, reverse, 0), last, reverse,
                     shapeOf(rows)[last]);
  return n.b.swapAxes(n.b.make<graph::CumSumOp>(rows.getType(), rows, reverse),
                      axis, last);
}

Value buildSoftmax(graph::Builder &b, Value input, int64_t axis, bool log) {
  const int64_t last = rankOf(input) - 1;
  const Value rows = b.swapAxes(input, axis, last);
  return b.swapAxes(b.make<graph::SoftmaxOp>(rows.getType(), rows, log), axis,
                    last);
}

Value lowerSoftmax(const Node &n, bool log) {
  return buildSoftmax(n.b, n.floatInput(0), n.axis(-1, rankOf(n.input(0))),
                      log);
}

Value lowerNorm(const Node &n, bool rms) {
  const ArrayRef<int64_t> shape = shapeOf(n.floatInput(0));
  const int64_t axis = n.axis(-1, std::ssize(shape));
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

void addLayerLowerings(Lowerings &to) {
  using enum Reduction;
  const auto sumSquares = [](const Node &n) {
    return lowerReduce(n, Sum, n.b.mul(n.input(0), n.input(0)));
  };
  to["ReduceSum"] = [](const Node &n) {
    return lowerReduce(n, Sum, n.input(0));
  };
  to["ReduceMax"] = [](const Node &n) {
    return lowerReduce(n, Max, n.input(0));
  };
  to["ReduceMin"] = [](const Node &n) {
    return lowerReduce(n, Min, n.input(0));
  };
  to["ReduceMean"] = [](const Node &n) {
    return lowerReduce(n, Sum, n.input(0), /*averages=*/true);
  };
  to["ReduceL1"] = [](const Node &n) {
    return lowerReduce(n, Sum, n.map(Function::Abs, n.input(0)));
  };
  to["ReduceSumSquare"] = sumSquares;
  to["ReduceL2"] = [=](const Node &n) {
    n.floatInput(0);
    // The norm of zeros has gradient 0, where the root's would be 0 / 0.
    const Value squares = sumSquares(n);
    const Value isZero = n.b.eq(squares, 0);
    return n.b.select(isZero, 0,
                      n.map(Function::Sqrt, n.b.select(isZero, 1, squares)));
  };
  to["ArgMax"] = [](const Node &n) { return lowerArgExtreme(n, Max); };
  to["ArgMin"] = [](const Node &n) { return lowerArgExtreme(n, Min); };
  to["CumSum"] = lowerCumSum;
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
