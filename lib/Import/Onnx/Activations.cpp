// Activations that are not one elementwise function.

#include "Decompositions.h"

using namespace mlir;

namespace memopt::import {
namespace {

using enum Function;

Value clampToUnit(graph::Builder &b, Value x) {
  return b.map(Min, {b.map(Relu, {x}), 1});
}

Value buildElu(graph::Builder &b, Value x, double alpha) {
  const Value positive = b.lt(0, x);
  const Value below = b.map(Expm1, {b.select(positive, 0, x)});
  return b.select(positive, x, b.mul(below, alpha));
}

Value buildSoftplus(graph::Builder &b, Value x) {
  // Above this the result is x in f32, and exp would soon overflow.
  const Value isLarge = b.lt(20, x);
  const Value grown = b.exp(b.select(isLarge, 0, x));
  return b.select(isLarge, x, b.map(Log1p, {grown}));
}

Value lowerSwish(const Node &n) {
  const Value x = n.floatInput(0);
  return n.b.mul(x, n.round(n.map(Sigmoid, n.b.mul(x, n.real("alpha", 1)))));
}

Value lowerShrink(const Node &n) {
  const Value x = n.input(0);
  const double bias = n.real("bias", 0);
  const double bound = n.real("lambd", 0.5);
  const Value above = n.b.map(Select, {n.b.lt(bound, x), n.b.sub(x, bias), 0});
  return n.b.cast(n.b.map(Select, {n.b.lt(x, -bound), n.b.add(x, bias), above}),
                  elementOf(x));
}

} // namespace

void addActivationLowerings(Lowerings &to) {
  to["Gelu"] = [](const Node &n) {
    const bool isTanh = n.choice("approximate", {"none", "tanh"}) == 1;
    return n.map(isTanh ? GeluTanh : Gelu, n.floatInput(0));
  };
  to["LeakyRelu"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    const Value leak = n.b.mul(x, n.real("alpha", 0.01));
    return n.b.select(n.b.lt(0, x), x, leak);
  };
  to["PRelu"] = [](const Node &n) {
    const Value x = n.input(0);
    const Value leak = n.b.mul(x, n.broadcast(n.input(1), shapeOf(x)));
    return n.b.select(n.b.lt(0, x), x, leak);
  };
  to["ThresholdedRelu"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    return n.b.select(n.b.lt(n.real("alpha", 1), x), x, 0);
  };
  to["Elu"] = [](const Node &n) {
    return buildElu(n.b, n.floatInput(0), n.real("alpha", 1));
  };
  to["Selu"] = [](const Node &n) {
    const double alpha = n.real("alpha", 1.6732632423543772);
    return n.b.mul(buildElu(n.b, n.floatInput(0), alpha),
                   n.real("gamma", 1.0507009873554805));
  };
  to["Celu"] = [](const Node &n) {
    const double alpha = n.real("alpha", 1);
    const Value x = n.floatInput(0);
    const Value positive = n.b.lt(0, x);
    const Value scaled = n.b.div(n.b.select(positive, 0, x), alpha);
    return n.b.select(positive, x, n.b.mul(n.map(Expm1, scaled), alpha));
  };
  to["Softplus"] = [](const Node &n) {
    return buildSoftplus(n.b, n.floatInput(0));
  };
  to["Mish"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    return n.b.mul(x, n.map(Tanh, buildSoftplus(n.b, x)));
  };
  to["Softsign"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    return n.b.div(x, n.b.add(n.map(Abs, x), 1));
  };
  to["HardSigmoid"] = [](const Node &n) {
    const Value scaled = n.b.mul(n.floatInput(0), n.real("alpha", 0.2));
    return clampToUnit(n.b, n.b.add(scaled, n.real("beta", 0.5)));
  };
  to["HardSwish"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    return n.b.mul(x, clampToUnit(n.b, n.b.add(n.b.div(x, 6), 0.5)));
  };
  to["Shrink"] = lowerShrink;
  to["Swish"] = lowerSwish;
  to["SwiGLU"] = [](const Node &n) {
    return n.map(Mul, {n.round(lowerSwish(n)), n.floatInput(1)});
  };
}

} // namespace memopt::import
