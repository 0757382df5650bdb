#include "kernels/fused/CudaRowPasses.h"

#include "kernels/fused/CudaTiling.h"

#include <algorithm>

namespace memopt::codegen {

RowPasses::RowPasses(const Launch &launch, const FusedForm &form)
    : ops(launch.body->ops), needed(ops.size()), kept(ops.size()) {
  for (size_t index = 0; index < ops.size(); ++index) {
    for (const int32_t operand : ops[index]->operands)
      needed[index] = std::max(needed[index], needed[operand]);
    if (isRowReduction(*ops[index]) && !findPeakOf(index))
      ++needed[index];
    total = std::max(total, needed[index]);
  }
  chooseKept(launch, form);
}

void RowPasses::chooseKept(const Launch &launch, const FusedForm &form) {
  const auto isElementwise = [&](size_t op) {
    return form.levels[op] == FusedForm::Level::Element;
  };
  std::vector<bool> early(ops.size()), readsOperand(ops.size());
  for (const int32_t result : launch.body->results)
    early[result] = isElementwise(result) && needed[result] == 0;
  for (size_t index = 0; index < ops.size(); ++index) {
    const format::ScalarOpT &op = *ops[index];
    if (early[index] || (isRowReduction(op) && needed[index] == 1))
      continue;
    readsOperand[index] =
        op.name == "load"
            ? isReadWhole(*launch.inputs[op.integer], form)
            : std::ranges::any_of(op.operands, [&](int32_t operand) -> bool {
                return readsOperand[operand];
              });
    if (readsOperand[index] && needed[index] > 0)
      return;
  }
  kept = early;
}

std::vector<size_t> RowPasses::reductionsOf(int pass) const {
  std::vector<size_t> reductions;
  for (size_t index = 0; index < ops.size(); ++index)
    if (isRowReduction(*ops[index]) && needed[index] == pass + 1)
      reductions.push_back(index);
  return reductions;
}

std::optional<size_t> RowPasses::findPeakOf(size_t op) const {
  if (ops[op]->name != "row_sum")
    return std::nullopt;
  const format::ScalarOpT &term = *ops[ops[op]->operands.at(0)];
  if (term.name != "exp" || ops[term.operands.at(0)]->name != "subf")
    return std::nullopt;
  const std::vector<int32_t> &sides = ops[term.operands[0]]->operands;
  const format::ScalarOpT &peak = *ops[sides.at(1)];
  if (peak.name != "row_max" || peak.operands.at(0) != sides[0])
    return std::nullopt;
  return sides[1];
}

} // namespace memopt::codegen
