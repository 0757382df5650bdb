#include "kernels/fused/CudaScalarOps.h"

#include "kernels/CudaSource.h"

#include <map>
#include <set>

namespace memopt::codegen {
namespace {

const std::map<std::string, std::string_view> &scalarExpressions() {
  static const std::map<std::string, std::string_view> expressions = {
      {"addf", "$a + $b"},
      {"subf", "$a - $b"},
      {"mulf", "$a * $b"},
      {"divf", "$a / $b"},
      {"remf", "fmodf($a, $b)"},
      {"powf", "powf($a, $b)"},
      {"maximumf", "Max()($a, $b)"},
      {"minimumf", "Min()($a, $b)"},
      {"negf", "-$a"},
      {"absf", "fabsf($a)"},
      {"exp", "expf($a)"},
      {"log", "logf($a)"},
      {"sqrt", "sqrtf($a)"},
      {"rsqrt", "rsqrtf($a)"},
      {"tanh", "tanhf($a)"},
      {"erf", "erff($a)"},
      {"sin", "sinf($a)"},
      {"cos", "cosf($a)"},
      {"floor", "floorf($a)"},
      {"ceil", "ceilf($a)"},
      {"tan", "tanf($a)"},
      {"asin", "asinf($a)"},
      {"acos", "acosf($a)"},
      {"atan", "atanf($a)"},
      {"sinh", "sinhf($a)"},
      {"cosh", "coshf($a)"},
      {"asinh", "asinhf($a)"},
      {"acosh", "acoshf($a)"},
      {"atanh", "atanhf($a)"},
      {"expm1", "expm1f($a)"},
      {"log1p", "log1pf($a)"},
      {"roundeven", "rintf($a)"},
      {"addi", "u64($a) + $b"},
      {"subi", "u64($a) - $b"},
      {"muli", "u64($a) * $b"},
      {"divsi", "$b == 0 ? 0 : $a / $b"},
      {"remsi", "$b == 0 ? 0 : $a % $b"},
      {"maxsi", "Max()($a, $b)"},
      {"minsi", "Min()($a, $b)"},
      {"divui", "$b == 0 ? 0 : u64($a) / u64($b)"},
      {"remui", "$b == 0 ? 0 : u64($a) % u64($b)"},
      {"maxui", "Max()(u64($a), u64($b))"},
      {"minui", "Min()(u64($a), u64($b))"},
      {"shli", "u64($b) > 63 ? 0 : u64($a) << $b"},
      {"shrui", "u64($b) > 63 ? 0 : u64($a) >> $b"},
      {"shrsi", "$a >> Min()(u64($b), u64(63))"},
      {"absi", "llabs($a)"},
      {"andi", "$a & $b"},
      {"ori", "$a | $b"},
      {"xori", "$a ^ $b"},
      {"cmpf.oeq", "$a == $b"},
      {"cmpf.une", "$a != $b"},
      {"cmpf.olt", "$a < $b"},
      {"cmpf.ole", "$a <= $b"},
      {"cmpi.eq", "$a == $b"},
      {"cmpi.ne", "$a != $b"},
      {"cmpi.slt", "$a < $b"},
      {"cmpi.sle", "$a <= $b"},
      {"cmpi.ult", "u64($a) < u64($b)"},
      {"cmpi.ule", "u64($a) <= u64($b)"},
      {"extui", "$a"},
      {"sitofp", "$a"},
      {"uitofp", "u64($a)"},
      {"fptosi", "$a != $a ? 0 : i64($a)"},
      {"fp8_scale", "chooseScale($a)"},
      {"fp8_code", "encodePair($a, 0)"},
      {"select", "$a ? $b : $c"},
      {"random", "draw($a, $b)"}};
  return expressions;
}

} // namespace

bool allowsQuickMath(const Launch &launch, const FusedForm &form) {
  static const std::set<std::string> jumps = {"floor", "ceil", "roundeven",
                                              "remf", "fptosi"};
  for (const auto &op : launch.body->ops)
    if (jumps.contains(op->name) || op->name.starts_with("cmpf"))
      return false;
  std::set<DType> types;
  for (const View *view : viewsOf(launch))
    if (form.isPerElement(*view) && isStoredWhole(*view))
      types.insert(view->dtype);
  return (types.contains(DType::BF16) || types.contains(DType::F16)) &&
         !types.contains(DType::F32) && !types.contains(DType::F64);
}

std::string_view findExpression(const std::string &op, bool isQuick) {
  static const std::map<std::string, std::string_view> quick = {
      {"divf", "quickDivide($a, $b)"},
      {"exp", "quickExp($a)"},
      {"erf", "quickErf($a)"}};
  if (isQuick && quick.contains(op))
    return quick.at(op);
  const auto found = scalarExpressions().find(op);
  if (found == scalarExpressions().end())
    fail("the scalar op '", op, "' has no CUDA form");
  return found->second;
}

} // namespace memopt::codegen
