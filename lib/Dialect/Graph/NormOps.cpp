#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {

static LogicalResult verifyRowOp(Operation *op) {
  const Value result = op->getResult(0);
  for (const Value operand : op->getOperands())
    if (shapeOf(operand) != shapeOf(result) || rankOf(operand) == 0 ||
        !isFloat(operand) || !isFloat(result))
      return op->emitOpError("needs floats of its own shape, with an axis");
  return success();
}

static SmallVector<LoopAxis> axesOfRows(Operation *op) {
  return matchingAxes(
      op, [&](int64_t axis) { return axis + 1 < rankOf(op->getOperand(0)); });
}

namespace {
struct Normalized {
  Value rows;
  Value inverseDeviation;
};
} // namespace

static Normalized normalize(Builder &b, LayerNormOp op) {
  const Value input = op.getInput();
  const Value centered =
      op.getRms() ? input : b.sub(input, b.meanOfRows(input));
  const Value variance = b.meanOfRows(b.mul(centered, centered));
  const Value inverse =
      b.map(Function::Rsqrt, {b.add(variance, op.getEpsilon())});
  return {b.mul(centered, inverse), inverse};
}

LogicalResult LayerNormOp::verify() { return verifyRowOp(*this); }

Value LayerNormOp::decompose(Builder &b) {
  return b.add(b.mul(normalize(b, *this).rows, getScale()), getShift());
}

void LayerNormOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  const Normalized normalized = normalize(b, *this);
  out.add(getShift(), [&] { return cotangent; });
  out.add(getScale(), [&] { return b.mul(cotangent, normalized.rows); });
  out.add(getInput(), [&] {
    const Value scaled = b.mul(cotangent, getScale());
    const Value along = b.meanOfRows(b.mul(scaled, normalized.rows));
    const Value centered =
        getRms() ? scaled : b.sub(scaled, b.meanOfRows(scaled));
    return b.mul(b.sub(centered, b.mul(normalized.rows, along)),
                 normalized.inverseDeviation);
  });
}

SmallVector<LoopAxis> LayerNormOp::getLoopAxes() { return axesOfRows(*this); }

namespace {
/// The steps of a softmax that does not overflow.
struct Exponentials {
  Exponentials(Builder &b, Value input)
      : peak(b.reduceRows(Reduction::Max, input)), shifted(b.sub(input, peak)),
        terms(b.exp(shifted)), total(b.reduceRows(Reduction::Sum, terms)) {}

  Value probabilities(Builder &b) const {
    return b.mul(terms, b.div(1, total));
  }
  Value logTotal(Builder &b) const { return b.map(Function::Log, {total}); }

  Value peak;
  Value shifted;
  Value terms;
  Value total;
};
} // namespace

LogicalResult SoftmaxOp::verify() { return verifyRowOp(*this); }

Value SoftmaxOp::decompose(Builder &b) {
  const Exponentials steps(b, getInput());
  return getLog() ? b.sub(steps.shifted, steps.logTotal(b))
                  : steps.probabilities(b);
}

void SoftmaxOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getInput(), [&] {
    if (getLog()) {
      const Value total = b.reduceRows(Reduction::Sum, cotangent);
      return b.sub(cotangent, b.mul(b.exp(getResult()), total));
    }
    const Value mean =
        b.reduceRows(Reduction::Sum, b.mul(cotangent, getResult()));
    return b.mul(getResult(), b.sub(cotangent, mean));
  });
}

SmallVector<LoopAxis> SoftmaxOp::getLoopAxes() { return axesOfRows(*this); }

PrecisionRule SoftmaxOp::getPrecisionRule() { return PrecisionRule::Wide; }

LogicalResult CrossEntropyOp::verify() {
  if (rankOf(getLogits()) == 0 || !isFloat(getLogits()) ||
      isFloat(getLabels()) ||
      shapeOf(getLogits()).drop_back() != shapeOf(getLabels()) ||
      shapeOf(getLabels()) != getType().getShape())
    return emitOpError(
        "needs one integer label and one loss per row of logits");
  return success();
}

/// A value per label, as a column beside the logits.
static Value asColumn(Builder &b, Value perLabel) {
  Shape shape(shapeOf(perLabel));
  shape.push_back(1);
  return b.reshape(perLabel, shape);
}

static Value markLabels(Builder &b, CrossEntropyOp op) {
  const Value classes =
      b.positions(shapeOf(op.getLogits()), rankOf(op.getLabels()));
  return b.eq(classes, asColumn(b, op.getLabels()));
}

Value CrossEntropyOp::decompose(Builder &b) {
  const Exponentials steps(b, getLogits());
  // From the logits themselves, so that it need not wait for their maximum.
  const Value picked = b.reduceRows(
      Reduction::Sum, b.select(markLabels(b, *this), getLogits(), 0));
  const Value losses =
      b.reshape(b.add(steps.logTotal(b), b.sub(steps.peak, picked)),
                getType().getShape());
  return b.select(b.eq(getLabels(), getIgnored()), 0, losses);
}

void CrossEntropyOp::differentiate(Builder &b, Value cotangent,
                                   Cotangents &out) {
  out.add(getLogits(), [&] {
    const Value probabilities = Exponentials(b, getLogits()).probabilities(b);
    const Value error = b.sub(probabilities, markLabels(b, *this));
    const Value gradient = b.mul(error, asColumn(b, cotangent));
    const Value labels =
        b.broadcast(asColumn(b, getLabels()), shapeOf(getLogits()));
    return b.select(b.eq(labels, getIgnored()), 0, gradient);
  });
}

SmallVector<LoopAxis> CrossEntropyOp::getLoopAxes() {
  return axesOfRows(*this);
}

PrecisionRule CrossEntropyOp::getPrecisionRule() { return PrecisionRule::Wide; }

LogicalResult MeanLossOp::verify() {
  if (rankOf(getTotal()) != 0 || rankOf(getCount()) != 0 ||
      rankOf(getResult()) != 0)
    return emitOpError("takes and gives scalars");
  return success();
}

static Value divideByCount(Builder &b, Value value, Value count) {
  const Value quotient = b.div(value, count);
  return b.select(b.eq(count, 0), 0, quotient);
}

Value MeanLossOp::decompose(Builder &b) {
  return divideByCount(b, getTotal(), getCount());
}

void MeanLossOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getTotal(), [&] { return divideByCount(b, cotangent, getCount()); });
  out.add(getCount(), [&] {
    const Value share = divideByCount(b, cotangent, getCount());
    return b.map(Function::Neg, {b.mul(share, getResult())});
  });
}

} // namespace memopt::graph
