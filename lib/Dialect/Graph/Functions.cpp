// The table of elementwise functions. A new one is a case in ElementwiseOps.td
// and a row here; one with a new scalar op also needs a line in each back end.

#include "memopt/Dialect/Graph/Functions.h"

#include "base/Random.h"
#include "kernels/fp8/Rounding.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace memopt::graph {
namespace {

using enum Function;
using N = Number;
using P = const Pullback &;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kInvSqrt2Pi = std::numbers::inv_sqrtpi * kSqrtHalf;
/// The constants of GELU's tanh form (Hendrycks and Gimpel, 2016).
constexpr double kGeluScale = 2 * kInvSqrt2Pi;
constexpr double kGeluCubic = 0.044715;

Value same(P p) { return p.g; }
Value negated(P p) { return p.b.map(Neg, {p.g}); }
Value square(P p) { return p.b.mul(p.x, p.x); }
Value overRoot(P p, Value x) { return p.b.mul(p.g, p.b.map(Rsqrt, {x})); }

Value sigmoid(Builder &b, Value x) {
  return b.div(1, b.add(b.exp(b.map(Neg, {x})), 1));
}

Value normalCdf(Builder &b, Value x) {
  return b.add(b.mul(b.map(Erf, {b.mul(x, kSqrtHalf)}), 0.5), 0.5);
}

Value geluTanhCore(Builder &b, Value x) {
  const Value slope =
      b.add(b.mul(b.mul(x, x), kGeluScale * kGeluCubic), kGeluScale);
  return b.map(Tanh, {b.mul(x, slope)});
}

Value geluTanhGradient(P p) {
  Builder &b = p.b;
  const Value core = geluTanhCore(b, p.x);
  const Value slope =
      b.add(b.mul(b.mul(p.x, p.x), 3 * kGeluScale * kGeluCubic), kGeluScale);
  const Value bend = b.mul(b.sub(1, b.mul(core, core)), slope);
  const Value twice = b.add(b.mul(p.x, bend), core);
  return b.mul(p.g, b.add(b.mul(twice, 0.5), 0.5));
}

/// A gate such as SwiGLU's is computed again, since its own gradient keeps its
/// input anyway.
Value regate(Builder &b, Value factor) {
  auto gate = factor.getDefiningOp<MapOp>();
  if (!gate || !llvm::is_contained({Silu, Gelu, GeluTanh}, gate.getFunction()))
    return factor;
  return b.clone(*gate.getOperation())->getResult(0);
}

/// For max and min: a tie shares the gradient, as in PyTorch.
Value shareIf(P p, Value wins) {
  const Value alone = p.b.select(wins, p.g, 0);
  const Value half = p.b.mul(p.g, 0.5);
  return p.b.select(p.b.eq(p.x, p.other), half, alone);
}

// Arguments with ops in them are nested, never side by side, since the order of
// side by side arguments differs between C++ compilers.
// clang-format off
const std::vector<FunctionRule> &allRules() {
  constexpr auto kWide = PrecisionRule::Wide;
  static const std::vector<FunctionRule> rules = {
  {Copy, 1, [](N x, N, N) { return x; }, "", "", {same}},
  {StopGradient, 1, [](N x, N, N) { return x; }, "", "", {},
   [](Builder &, Value x) { return x; }},
  {Add, 2, [](N x, N y, N) { return x + y; }, "arith.addf", "arith.addi",
   {same, same}},
  {Sub, 2, [](N x, N y, N) { return x - y; }, "arith.subf", "arith.subi",
   {same, negated}},
  {Mul, 2, [](N x, N y, N) { return x * y; }, "arith.mulf", "arith.muli",
   {[](P p) { return p.b.mul(p.g, regate(p.b, p.other)); },
    [](P p) { return p.b.mul(p.g, regate(p.b, p.x)); }}},
  {Div, 2, [](N x, N y, N) { return x / y; }, "arith.divf", "arith.divsi",
   {[](P p) { return p.b.div(p.g, p.other); },
    [](P p) { return p.b.div(p.b.mul(negated(p), p.y), p.other); }}},
  {Rem, 2, [](N x, N y, N) { return std::fmod(x, y); },
   "arith.remf", "arith.remsi",
   {same,
    [](P p) { return p.b.mul(p.g, p.b.div(p.b.sub(p.y, p.x), p.other)); }}},
  {Max, 2, [](N x, N y, N) { return x > y || std::isnan(x) ? x : y; },
   "arith.maximumf", "arith.maxsi",
   {[](P p) { return shareIf(p, p.b.lt(p.other, p.x)); },
    [](P p) { return shareIf(p, p.b.lt(p.x, p.other)); }}},
  {Min, 2, [](N x, N y, N) { return x < y || std::isnan(x) ? x : y; },
   "arith.minimumf", "arith.minsi",
   {[](P p) { return shareIf(p, p.b.lt(p.x, p.other)); },
    [](P p) { return shareIf(p, p.b.lt(p.other, p.x)); }}},
  {Pow, 2, [](N x, N y, N) { return std::pow(x, y); }, "math.powf", "",
   {[](P p) {
      const Value lower = p.b.map(Pow, {p.x, p.b.sub(p.other, 1)});
      return p.b.mul(p.g, p.b.mul(lower, p.other));
    },
    [](P p) {
      const Value slope = p.b.mul(p.y, p.b.map(Log, {p.x}));
      return p.b.mul(p.g, p.b.select(p.b.eq(p.x, 0), 0, slope));
    }}, nullptr, kWide},
  {Neg, 1, [](N x, N, N) { return -x; }, "arith.negf", "", {negated}},
  {Abs, 1, [](N x, N, N) { return std::abs(x); }, "math.absf", "math.absi",
   {[](P p) {
      const Value rising = p.b.select(p.b.lt(0, p.x), p.g, 0);
      const Value falling = negated(p);
      return p.b.select(p.b.lt(p.x, 0), falling, rising);
    }}},
  {Exp, 1, [](N x, N, N) { return std::exp(x); }, "math.exp", "",
   {[](P p) { return p.b.mul(p.g, p.y); }}, nullptr, kWide},
  {Log, 1, [](N x, N, N) { return std::log(x); }, "math.log", "",
   {[](P p) { return p.b.div(p.g, p.x); }}, nullptr, kWide},
  {Sqrt, 1, [](N x, N, N) { return std::sqrt(x); }, "math.sqrt", "",
   {[](P p) { return p.b.div(p.b.mul(p.g, 0.5), p.y); }}},
  {Rsqrt, 1, [](N x, N, N) { return 1 / std::sqrt(x); }, "math.rsqrt", "",
   {[](P p) { return p.b.div(p.b.mul(p.b.mul(p.g, -0.5), p.y), p.x); }},
   nullptr, kWide},
  {Tanh, 1, [](N x, N, N) { return std::tanh(x); }, "math.tanh", "",
   {[](P p) { return p.b.mul(p.g, p.b.sub(1, p.b.mul(p.y, p.y))); }}},
  {Erf, 1, [](N x, N, N) { return std::erf(x); }, "math.erf", "",
   {[](P p) {
      const Value bell = p.b.exp(p.b.map(Neg, {p.b.mul(p.x, p.x)}));
      return p.b.mul(p.g, p.b.mul(bell, 2 * std::numbers::inv_sqrtpi));
    }}},
  {Sin, 1, [](N x, N, N) { return std::sin(x); }, "math.sin", "",
   {[](P p) { return p.b.mul(p.g, p.b.map(Cos, {p.x})); }}},
  {Cos, 1, [](N x, N, N) { return std::cos(x); }, "math.cos", "",
   {[](P p) { return p.b.map(Neg, {p.b.mul(p.g, p.b.map(Sin, {p.x}))}); }}},
  {Floor, 1, [](N x, N, N) { return std::floor(x); }, "math.floor", "", {}},
  {Ceil, 1, [](N x, N, N) { return std::ceil(x); }, "math.ceil", "", {}},
  {Tan, 1, [](N x, N, N) { return std::tan(x); }, "math.tan", "",
   {[](P p) { return p.b.mul(p.g, p.b.add(p.b.mul(p.y, p.y), 1)); }},
   nullptr, kWide},
  {Asin, 1, [](N x, N, N) { return std::asin(x); }, "math.asin", "",
   {[](P p) { return overRoot(p, p.b.sub(1, square(p))); }}, nullptr, kWide},
  {Acos, 1, [](N x, N, N) { return std::acos(x); }, "math.acos", "",
   {[](P p) { return p.b.map(Neg, {overRoot(p, p.b.sub(1, square(p)))}); }},
   nullptr, kWide},
  {Atan, 1, [](N x, N, N) { return std::atan(x); }, "math.atan", "",
   {[](P p) { return p.b.div(p.g, p.b.add(square(p), 1)); }}},
  {Sinh, 1, [](N x, N, N) { return std::sinh(x); }, "math.sinh", "",
   {[](P p) { return p.b.mul(p.g, p.b.map(Cosh, {p.x})); }}, nullptr, kWide},
  {Cosh, 1, [](N x, N, N) { return std::cosh(x); }, "math.cosh", "",
   {[](P p) { return p.b.mul(p.g, p.b.map(Sinh, {p.x})); }}, nullptr, kWide},
  {Asinh, 1, [](N x, N, N) { return std::asinh(x); }, "math.asinh", "",
   {[](P p) { return overRoot(p, p.b.add(square(p), 1)); }}},
  {Acosh, 1, [](N x, N, N) { return std::acosh(x); }, "math.acosh", "",
   {[](P p) { return overRoot(p, p.b.sub(square(p), 1)); }}},
  {Atanh, 1, [](N x, N, N) { return std::atanh(x); }, "math.atanh", "",
   {[](P p) { return p.b.div(p.g, p.b.sub(1, square(p))); }}},
  {Expm1, 1, [](N x, N, N) { return std::expm1(x); }, "math.expm1", "",
   {[](P p) { return p.b.mul(p.g, p.b.add(p.y, 1)); }}, nullptr, kWide},
  {Log1p, 1, [](N x, N, N) { return std::log1p(x); }, "math.log1p", "",
   {[](P p) { return p.b.div(p.g, p.b.add(p.x, 1)); }}, nullptr, kWide},
  {RoundEven, 1, [](N x, N, N) { return std::nearbyint(x); },
   "math.roundeven", "", {}},
  {ShiftLeft, 2,
   [](N x, N y, N) -> N {
     return y < 0 || y > 63 ? 0 : int64_t(uint64_t(bitsOf(x)) << int(y));
   }, "", "arith.shli", {}},
  {ShiftRight, 2,
   [](N x, N y, N) {
     return std::floor(std::ldexp(x, y < 0 || y > 63 ? -64 : -int(y)));
   }, "", "arith.shrsi", {}},
  {Sigmoid, 1, [](N x, N, N) { return 1 / (1 + std::exp(-x)); }, "", "",
   {[](P p) { return p.b.mul(p.g, p.b.mul(p.y, p.b.sub(1, p.y))); }}, sigmoid},
  {Silu, 1, [](N x, N, N) { return x / (1 + std::exp(-x)); }, "", "",
   {[](P p) {
      const Value gate = sigmoid(p.b, p.x);
      const Value bend = p.b.add(p.b.mul(p.x, p.b.sub(1, gate)), 1);
      return p.b.mul(p.g, p.b.mul(gate, bend));
    }},
   [](Builder &b, Value x) { return b.mul(x, sigmoid(b, x)); }},
  {Relu, 1, [](N x, N, N) { return x < 0 ? 0 : x; }, "", "",
   {[](P p) { return p.b.select(p.b.lt(0, p.y), p.g, 0); }},
   [](Builder &b, Value x) { return b.map(Max, {x, 0}); }},
  {Gelu, 1, [](N x, N, N) { return x * std::erfc(-x * kSqrtHalf) / 2; }, "", "",
   {[](P p) {
      const Value bell = p.b.exp(p.b.mul(p.b.mul(p.x, p.x), -0.5));
      const Value bend = p.b.mul(p.x, p.b.mul(bell, kInvSqrt2Pi));
      return p.b.mul(p.g, p.b.add(normalCdf(p.b, p.x), bend));
    }},
   [](Builder &b, Value x) { return b.mul(x, normalCdf(b, x)); }},
  {GeluTanh, 1,
   [](N x, N, N) {
     return x * (1 + std::tanh(kGeluScale * x * (1 + kGeluCubic * x * x))) / 2;
   }, "", "", {geluTanhGradient},
   [](Builder &b, Value x) {
     return b.mul(x, b.add(b.mul(geluTanhCore(b, x), 0.5), 0.5));
   }},
  {Eq, 2, [](N x, N y, N) -> N { return x == y; },
   "arith.cmpf oeq", "arith.cmpi eq", {}},
  {Ne, 2, [](N x, N y, N) -> N { return x != y; },
   "arith.cmpf une", "arith.cmpi ne", {}},
  {Lt, 2, [](N x, N y, N) -> N { return x < y; },
   "arith.cmpf olt", "arith.cmpi slt", {}},
  {Le, 2, [](N x, N y, N) -> N { return x <= y; },
   "arith.cmpf ole", "arith.cmpi sle", {}},
  {And, 2, [](N x, N y, N) -> N { return bitsOf(x) & bitsOf(y); },
   "", "arith.andi", {}},
  {Or, 2, [](N x, N y, N) -> N { return bitsOf(x) | bitsOf(y); },
   "", "arith.ori", {}},
  {Xor, 2, [](N x, N y, N) -> N { return bitsOf(x) ^ bitsOf(y); },
   "", "arith.xori", {}},
  {Select, 3, [](N test, N x, N y) { return test != 0 ? x : y; },
   "arith.select", "arith.select",
   {nullptr, [](P p) { return p.b.select(p.x, p.g, 0); },
    [](P p) { return p.b.select(p.x, 0, p.g); }}},
  {Random, 2,
   [](N key, N index, N) -> N {
     return RandomDraws()(bitsOf(key), bitsOf(index));
   }, "", "graph.random", {}},
  {Fp8Scale, 1, [](N x, N, N) -> N { return chooseFp8Scale(float(x)); },
   "graph.fp8_scale", "", {}},
  {Fp8Code, 1, [](N x, N, N) -> N { return encodeFp8(float(x)); },
   "graph.fp8_code", "", {}},
  };
  return rules;
}
// clang-format on

} // namespace

const FunctionRule &ruleOf(Function function) {
  return *llvm::find_if(allRules(), [&](const FunctionRule &rule) {
    return rule.function == function;
  });
}

} // namespace memopt::graph
