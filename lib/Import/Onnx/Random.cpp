// Random tensors. As a dropout mask, each is a function of the step's key, its
// node and an index, so a recomputed or sliced copy has the same values.

#include "Node.h"

#include "base/Random.h"

#include <numbers>

using namespace mlir;

namespace memopt::import {
namespace {

/// Multiples of 2^-24 in [0, 1), as PyTorch draws for f32.
Value drawUniform(const Node &n, ArrayRef<int64_t> shape) {
  constexpr int64_t kLowValues = 256;
  graph::Builder &b = n.b;
  const auto draw = [&] {
    const Value key = b.randomKey(n.scope.randomStreams++, shape);
    return b.map(Function::Random, {key, b.iota(shape)});
  };
  const Value high = b.mul(draw(), kLowValues);
  const Value low = b.map(Function::And, {draw(), kLowValues - 1});
  return b.mul(b.add(high, low), 1.0 / (kRandomRange * kLowValues));
}

Value lowerUniform(const Node &n, ArrayRef<int64_t> shape) {
  const double low = n.real("low", 0);
  return n.b.add(n.b.mul(drawUniform(n, shape), n.real("high", 1) - low), low);
}

/// By the transform of Box and Muller (1958).
Value lowerNormal(const Node &n, ArrayRef<int64_t> shape) {
  graph::Builder &b = n.b;
  const Value log = n.map(Function::Log, b.sub(1, drawUniform(n, shape)));
  const Value radius = n.map(Function::Sqrt, b.mul(log, -2));
  const Value angle = b.mul(drawUniform(n, shape), 2 * std::numbers::pi);
  const Value standard = b.mul(radius, n.map(Function::Cos, angle));
  return b.add(b.mul(standard, n.real("scale", 1)), n.real("mean", 0));
}

Value lowerBernoulli(const Node &n) {
  const Value chances = n.floatInput(0);
  const Type element = n.attribute("dtype")
                           ? toIrType(n.integer("dtype", 0), n.b.getContext())
                           : elementOf(chances);
  return n.b.cast(n.b.lt(drawUniform(n, shapeOf(chances)), chances), element);
}

} // namespace

void addRandomLowerings(Lowerings &to) {
  for (const auto &[name, draw] : {std::pair("RandomUniform", &lowerUniform),
                                   std::pair("RandomNormal", &lowerNormal)}) {
    const auto drawAny = [draw](const Node &n, ArrayRef<int64_t> shape) {
      checkShape(shape);
      return countElements(shape) == 0 ? n.empty(shape, n.b.getF32Type())
                                       : draw(n, shape);
    };
    to[name] = [=](const Node &n) { return drawAny(n, n.integers("shape")); };
    to[concat(name, "Like")] = [=](const Node &n) {
      return drawAny(n, n.inputType(0).getShape());
    };
  }
  to["Bernoulli"] = lowerBernoulli;
}

} // namespace memopt::import
