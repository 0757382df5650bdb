#include "Node.h"

using namespace mlir;

namespace memopt::import {
namespace {

using enum Function;

Value lowerVariadic(const Node &n, Function function) {
  Value result = n.input(0);
  for (int index = 1; index < n.inputCount(); ++index)
    result = n.map(function, {result, n.input(index)});
  return result;
}

Value lowerPow(const Node &n) {
  const Value power = n.map(Pow, {n.input(0), n.input(1)});
  return n.b.cast(power, elementOf(n.input(0)));
}

/// Without `fmod` the result has the divisor's sign.
Value lowerMod(const Node &n) {
  const Value divisor = n.input(1);
  const Value rest = n.map(Rem, {n.input(0), divisor});
  return n.integer("fmod", 0) ? rest
                              : n.map(Rem, {n.b.add(rest, divisor), divisor});
}

/// By selection, so that the gradient passes at a bound, as in PyTorch.
Value lowerClip(const Node &n) {
  Value value = n.input(0);
  if (n.hasInput(1))
    value = n.b.select(n.map(Lt, {value, n.input(1)}), n.input(1), value);
  if (n.hasInput(2))
    value = n.b.select(n.map(Lt, {n.input(2), value}), n.input(2), value);
  return value;
}

Value clampToUnit(graph::Builder &b, Value x) {
  return b.map(Min, {b.map(Relu, {x}), 1});
}

Value lowerDropout(const Node &n) {
  const auto ratio = static_cast<double>(n.scalarInput(1, 0.5));
  if (!(ratio >= 0 && ratio <= 1))
    fail("its ratio ", ratio, " is not between 0 and 1");
  if (!n.hasInput(2) && n.hasInput(1) && ratio > 0)
    ++n.scope.inertDropouts;
  const double applied = n.scalarInput(2, 0) != 0 ? ratio : 0;
  const int64_t stream = n.scope.randomStreams++;
  if (n.hasOutput(1)) {
    const Value ones = n.b.splat(1, shapeOf(n.input(0)), n.b.getF32Type());
    n.setOutput(1, n.b.ne(n.b.dropout(ones, applied, stream), 0));
  }
  return n.b.dropout(n.floatInput(0), applied, stream);
}

Value lowerCast(const Node &n, Type element) {
  const Value input = n.inputOrEmpty(0);
  return input ? n.b.cast(input, element) : input;
}

void addActivations(Lowerings &to) {
  to["Gelu"] = [](const Node &n) {
    const bool isTanh = n.text("approximate", "none") == "tanh";
    return n.map(isTanh ? GeluTanh : Gelu, n.floatInput(0));
  };
  to["LeakyRelu"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    const Value leak = n.b.mul(x, n.real("alpha", 0.01));
    return n.b.select(n.b.lt(0, x), x, leak);
  };
  to["Elu"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    const Value positive = n.b.lt(0, x);
    const Value below = n.b.sub(n.b.exp(n.b.select(positive, 0, x)), 1);
    return n.b.select(positive, x, n.b.mul(below, n.real("alpha", 1)));
  };
  to["Softplus"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    // Above this the result is x in f32, and exp would soon overflow.
    const Value isLarge = n.b.lt(20, x);
    const Value grown = n.b.add(n.b.exp(n.b.select(isLarge, 0, x)), 1);
    return n.b.select(isLarge, x, n.b.map(Log, {grown}));
  };
  to["HardSigmoid"] = [](const Node &n) {
    const Value scaled = n.b.mul(n.floatInput(0), n.real("alpha", 0.2));
    return clampToUnit(n.b, n.b.add(scaled, n.real("beta", 0.5)));
  };
  to["HardSwish"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    return n.b.mul(x, clampToUnit(n.b, n.b.add(n.b.div(x, 6), 0.5)));
  };
}

} // namespace

void addElementwiseLowerings(Lowerings &to) {
  using Named = std::initializer_list<std::pair<const char *, Function>>;
  for (const auto &[name, function] :
       Named{{"Neg", Neg}, {"Abs", Abs}, {"Relu", Relu}})
    to[name] = [function](const Node &n) {
      return n.map(function, n.input(0));
    };
  for (const auto &[name, function] : Named{{"Exp", Exp},
                                            {"Log", Log},
                                            {"Sqrt", Sqrt},
                                            {"Tanh", Tanh},
                                            {"Erf", Erf},
                                            {"Sin", Sin},
                                            {"Cos", Cos},
                                            {"Floor", Floor},
                                            {"Ceil", Ceil},
                                            {"Sigmoid", Sigmoid}})
    to[name] = [function](const Node &n) {
      return n.map(function, n.floatInput(0));
    };
  for (const auto &[name, function] : Named{{"Add", Add},
                                            {"Sub", Sub},
                                            {"Mul", Mul},
                                            {"Div", Div},
                                            {"Equal", Eq},
                                            {"Less", Lt},
                                            {"LessOrEqual", Le}})
    to[name] = [function](const Node &n) {
      return n.map(function, {n.input(0), n.input(1)});
    };
  for (const auto &[name, function] :
       Named{{"Greater", Lt}, {"GreaterOrEqual", Le}})
    to[name] = [function](const Node &n) {
      return n.map(function, {n.input(1), n.input(0)});
    };
  for (const auto &[name, function] : Named{{"And", And},
                                            {"Or", Or},
                                            {"Xor", Xor},
                                            {"BitwiseAnd", And},
                                            {"BitwiseOr", Or},
                                            {"BitwiseXor", Xor}})
    to[name] = [function](const Node &n) {
      return n.map(function, {n.indexInput(0), n.indexInput(1)});
    };
  for (const auto &[name, function] :
       Named{{"Max", Max}, {"Min", Min}, {"Sum", Add}})
    to[name] = [function](const Node &n) { return lowerVariadic(n, function); };

  to["Mean"] = [](const Node &n) {
    return n.b.div(lowerVariadic(n, Add), n.inputCount());
  };
  to["Pow"] = lowerPow;
  to["Mod"] = lowerMod;
  to["Clip"] = lowerClip;
  to["Dropout"] = lowerDropout;
  to["Identity"] = [](const Node &n) { return n.inputOrEmpty(0); };
  to["Not"] = [](const Node &n) { return n.b.invert(n.input(0)); };
  to["Reciprocal"] = [](const Node &n) { return n.b.div(1, n.floatInput(0)); };
  to["IsNaN"] = [](const Node &n) { return n.b.ne(n.input(0), n.input(0)); };
  to["IsInf"] = [](const Node &n) {
    const Value x = n.floatInput(0);
    Value found = n.b.splat(0, shapeOf(x), n.b.getI1Type());
    if (n.integer("detect_positive", 1))
      found = n.map(Or, {found, n.b.eq(x, HUGE_VAL)});
    if (n.integer("detect_negative", 1))
      found = n.map(Or, {found, n.b.eq(x, -HUGE_VAL)});
    return found;
  };
  to["Sign"] = [](const Node &n) {
    const Value x = n.input(0);
    const Value positive = n.b.cast(n.b.lt(0, x), elementOf(x));
    return n.b.select(n.b.lt(x, 0), -1, positive);
  };
  to["Where"] = [](const Node &n) {
    return n.map(Select, {n.input(0), n.input(1), n.input(2)});
  };
  to["Cast"] = [](const Node &n) {
    return lowerCast(n, toIrType(n.integer("to", 0), n.b.getContext()));
  };
  to["CastLike"] = [](const Node &n) {
    return lowerCast(n, elementOf(n.input(1)));
  };
  addActivations(to);
}

} // namespace memopt::import
