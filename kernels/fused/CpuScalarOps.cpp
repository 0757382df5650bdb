#include "kernels/fused/CpuScalarOps.h"

#include "base/Error.h"
#include "base/Random.h"
#include "kernels/fp8/Rounding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace memopt::cpu {
namespace {

using Op = format::ScalarOpT;
using Int = int64_t;
/// Integer arithmetic wraps.
using Bits = uint64_t;

struct Loop {
  size_t arity;
  VectorLoop run;
};

template <typename Function, typename Result, typename... Arguments>
constexpr Loop makeLoop(Result (Function::* /*call*/)(Arguments...) const) {
  using Stored = std::conditional_t<std::is_same_v<Result, bool>, Int, Result>;
  return {sizeof...(Arguments),
          [](const Op &, const Operands &in, void *out, int64_t count) {
            [&]<size_t... Index>(std::index_sequence<Index...>) {
              const Operands from = in;
              for (int64_t i = 0; i < count; ++i)
                static_cast<Stored *>(out)[i] = Function()(
                    static_cast<const Arguments *>(from[Index])[i]...);
            }(std::index_sequence_for<Arguments...>());
          }};
}

/// The loop that applies a lambda without captures to each element.
template <typename Function>
constexpr Loop each(Function /*function*/) {
  return makeLoop(&Function::operator());
}

template <typename T, typename Function>
constexpr Loop fold(Function /*function*/) {
  return {1, [](const Op &, const Operands &in, void *out, int64_t count) {
            const auto *values = static_cast<const T *>(in[0]);
            // Floats are summed in double, so long rows lose nothing.
            std::conditional_t<std::is_same_v<T, float>, double, T> total =
                values[0];
            for (int64_t i = 1; i < count; ++i)
              total = Function()(total, decltype(total){values[i]});
            *static_cast<T *>(out) = static_cast<T>(total);
          }};
}

// A NaN operand gives NaN, as in PyTorch.
const auto larger = [](auto a, auto b) {
  return a > b || std::isnan(a) ? a : b;
};
const auto smaller = [](auto a, auto b) {
  return a < b || std::isnan(a) ? a : b;
};

void roundToStorage(const Op &op, const Operands &in, void *out,
                    int64_t count) {
  const DType wide = op.type == DType::F32 ? DType::F32 : DType::I64;
  const auto narrow = static_cast<DType>(op.integer);
  thread_local std::vector<int64_t> stored;
  stored.resize(count);
  convert(in[0], wide, 1, stored.data(), narrow, count);
  convert(stored.data(), narrow, 1, out, wide, count);
}

void drawRandom(const Op & /*op*/, const Operands &in, void *out,
                int64_t count) {
  RandomDraws draw;
  for (int64_t i = 0; i < count; ++i)
    static_cast<Int *>(out)[i] = draw(static_cast<const Int *>(in[0])[i],
                                      static_cast<const Int *>(in[1])[i]);
}

void truncateToInteger(const Op & /*op*/, const Operands &in, void *out,
                       int64_t count) {
  convert(in[0], DType::F32, 1, out, DType::I64, count);
}

const std::map<std::string, Loop> &floatLoops() {
  static const std::map<std::string, Loop> loops = {
      {"addf", each([](float a, float b) { return a + b; })},
      {"subf", each([](float a, float b) { return a - b; })},
      {"mulf", each([](float a, float b) { return a * b; })},
      {"divf", each([](float a, float b) { return a / b; })},
      {"remf", each([](float a, float b) { return std::fmod(a, b); })},
      {"maximumf", each([](float a, float b) { return larger(a, b); })},
      {"minimumf", each([](float a, float b) { return smaller(a, b); })},
      {"powf", each([](float a, float b) { return std::pow(a, b); })},
      {"negf", each([](float a) { return -a; })},
      {"absf", each([](float a) { return std::abs(a); })},
      {"exp", each([](float a) { return std::exp(a); })},
      {"log", each([](float a) { return std::log(a); })},
      {"sqrt", each([](float a) { return std::sqrt(a); })},
      {"rsqrt", each([](float a) { return 1 / std::sqrt(a); })},
      {"tanh", each([](float a) { return std::tanh(a); })},
      {"erf", each([](float a) { return std::erf(a); })},
      {"sin", each([](float a) { return std::sin(a); })},
      {"cos", each([](float a) { return std::cos(a); })},
      {"floor", each([](float a) { return std::floor(a); })},
      {"ceil", each([](float a) { return std::ceil(a); })},
      {"tan", each([](float a) { return std::tan(a); })},
      {"asin", each([](float a) { return std::asin(a); })},
      {"acos", each([](float a) { return std::acos(a); })},
      {"atan", each([](float a) { return std::atan(a); })},
      {"sinh", each([](float a) { return std::sinh(a); })},
      {"cosh", each([](float a) { return std::cosh(a); })},
      {"asinh", each([](float a) { return std::asinh(a); })},
      {"acosh", each([](float a) { return std::acosh(a); })},
      {"atanh", each([](float a) { return std::atanh(a); })},
      {"expm1", each([](float a) { return std::expm1(a); })},
      {"log1p", each([](float a) { return std::log1p(a); })},
      {"roundeven", each([](float a) { return std::nearbyint(a); })},
      {"fp8_scale", each([](float a) { return chooseFp8Scale(a); })},
      {"sitofp", each([](Int a) { return static_cast<float>(a); })},
      {"uitofp", each([](Bits a) { return static_cast<float>(a); })},
      {"select", each([](Int test, float a, float b) { return test ? a : b; })},
      {"round", {1, roundToStorage}},
      {"row_sum", fold<float>(std::plus<>())},
      {"row_max", fold<float>(larger)},
      {"row_min", fold<float>(smaller)},
  };
  return loops;
}

const std::map<std::string, Loop> &integerLoops() {
  static const std::map<std::string, Loop> loops = {
      {"addi", each([](Bits a, Bits b) { return a + b; })},
      {"subi", each([](Bits a, Bits b) { return a - b; })},
      {"muli", each([](Bits a, Bits b) { return a * b; })},
      // Division by zero gives zero, where the processor would trap.
      {"divsi", each([](Int a, Int b) {
         if (b == 0 || b == -1)
           return static_cast<Int>(static_cast<Bits>(a) * b);
         return a / b;
       })},
      {"remsi",
       each([](Int a, Int b) { return b == 0 || b == -1 ? 0 : a % b; })},
      {"maxsi", each([](Int a, Int b) { return std::max(a, b); })},
      {"minsi", each([](Int a, Int b) { return std::min(a, b); })},
      {"divui", each([](Bits a, Bits b) { return b == 0 ? 0 : a / b; })},
      {"remui", each([](Bits a, Bits b) { return b == 0 ? 0 : a % b; })},
      {"maxui", each([](Bits a, Bits b) { return std::max(a, b); })},
      {"minui", each([](Bits a, Bits b) { return std::min(a, b); })},
      {"shli", each([](Bits a, Bits b) { return b > 63 ? 0 : a << b; })},
      {"shrui", each([](Bits a, Bits b) { return b > 63 ? 0 : a >> b; })},
      {"shrsi", each([](Int a, Bits b) { return a >> std::min<Bits>(b, 63); })},
      {"absi", each([](Int a) { return a < 0 ? -static_cast<Bits>(a) : a; })},
      {"andi", each([](Bits a, Bits b) { return a & b; })},
      {"ori", each([](Bits a, Bits b) { return a | b; })},
      {"xori", each([](Bits a, Bits b) { return a ^ b; })},
      {"cmpf.oeq", each([](float a, float b) { return a == b; })},
      {"cmpf.une", each([](float a, float b) { return a != b; })},
      {"cmpf.olt", each([](float a, float b) { return a < b; })},
      {"cmpf.ole", each([](float a, float b) { return a <= b; })},
      {"cmpi.eq", each([](Int a, Int b) { return a == b; })},
      {"cmpi.ne", each([](Int a, Int b) { return a != b; })},
      {"cmpi.slt", each([](Int a, Int b) { return a < b; })},
      {"cmpi.sle", each([](Int a, Int b) { return a <= b; })},
      {"cmpi.ult", each([](Bits a, Bits b) { return a < b; })},
      {"cmpi.ule", each([](Bits a, Bits b) { return a <= b; })},
      {"extui", each([](Int a) { return a; })},
      {"fp8_code", each([](float a) -> Int { return encodeFp8(a); })},
      {"fptosi", {1, truncateToInteger}},
      {"select", each([](Int test, Int a, Int b) { return test ? a : b; })},
      {"round", {1, roundToStorage}},
      {"random", {2, drawRandom}},
      {"row_sum", fold<Bits>(std::plus<>())},
      {"row_max", fold<Int>(larger)},
      {"row_min", fold<Int>(smaller)},
  };
  return loops;
}

} // namespace

VectorLoop findVectorLoop(const Op &op) {
  const auto &loops = op.type == DType::F32 ? floatLoops() : integerLoops();
  const auto found = loops.find(op.name);
  if (found == loops.end() || found->second.arity != op.operands.size())
    fail("the program needs the scalar op '", op.name, "' on ",
         op.operands.size(), " operands, which this memopt lacks");
  return found->second.run;
}

} // namespace memopt::cpu
