// Connectionist temporal classification (Graves et al., 2006), as its forward
// recursion, unrolled. docs/formats.md defines the op.

#include "Decompositions.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// Stands for the logarithm of 0, whose gradient would be NaN.
constexpr double kImpossible = -1e30;

Value addExponentials(graph::Builder &b, ArrayRef<Value> terms) {
  Value peak = terms[0];
  for (const Value term : terms.drop_front())
    peak = b.map(Function::Max, {peak, term});
  peak = b.map(Function::StopGradient, {peak});
  Value sum;
  for (const Value term : terms) {
    const Value share = b.exp(b.sub(term, peak));
    sum = sum ? b.add(sum, share) : share;
  }
  return b.add(b.map(Function::Log, {sum}), peak);
}

Value lowerCtc(const Node &n) {
  // Planning takes time with the number of ops.
  constexpr int64_t kMostSteps = 2048;
  graph::Builder &b = n.b;
  if (rankOf(n.floatInput(0)) != 3)
    fail("it takes scores of [step, batch, state]");
  const int64_t steps = shapeOf(n.input(0))[0];
  const Shape shape(shapeOf(n.input(0)).drop_front());
  if (steps > kMostSteps)
    fail("it is supported up to ", kMostSteps, " steps, and it has ", steps);
  const Value scores = b.map(Function::Max, {n.input(0), kImpossible});
  const Value maySkip = n.broadcast(n.indexInput(1), shape);
  const Value lengths =
      insertAxis(b, n.broadcast(n.indexInput(2), shape[0]), 1);
  const Value isFinal = n.broadcast(n.indexInput(3), shape);

  Value paths = b.select(b.eq(b.positions(shape, 1), 0), 0.0, kImpossible);
  for (int64_t step = 0; step < steps; ++step) {
    const Value padded = b.pad(paths, 1, 2, 0, kImpossible);
    const Value advanced = b.slice(padded, 1, 1, shape[1]);
    const Value skipped =
        b.select(maySkip, b.slice(padded, 1, 0, shape[1]), kImpossible);
    const Value arriving = addExponentials(b, {paths, advanced, skipped});
    const Value next =
        b.add(arriving, b.reshape(b.slice(scores, 0, step, 1), shape));
    paths = b.select(b.lt(step, lengths), next, paths);
  }
  const Value ends = b.select(isFinal, paths, kImpossible);
  const Value peak =
      b.map(Function::StopGradient, {b.reduceRows(Reduction::Max, ends)});
  const Value sum = b.reduceRows(Reduction::Sum, b.exp(b.sub(ends, peak)));
  const Value loss = b.mul(b.add(b.map(Function::Log, {sum}), peak), -1);
  return b.reshape(b.select(b.le(peak, kImpossible / 2), HUGE_VAL, loss),
                   shape[0]);
}

} // namespace

void addCtcLowerings(Lowerings &to) { to["memopt.CtcLoss"] = lowerCtc; }

} // namespace memopt::import
