#include "kernels/fused/Contract.h"

#include <algorithm>

namespace memopt {

FusedForm::FusedForm(const Launch &launch)
    : rows(integerAttribute(launch, "rows")),
      columns(integerAttribute(launch, "columns")),
      parts(integerAttribute(launch, "parts")) {
  require(launch.body && rows > 0 && columns > 0 && parts > 0 &&
              parts <= rows && checkedProduct(rows, columns) < INT64_MAX / 4 &&
              launch.body->results.size() == launch.outputs.size(),
          "needs a body with a result for each output, and at most a part for "
          "each row");
  for (const auto &input : launch.inputs)
    require(isPerElement(*input) || countElements(input->shape) == rows,
            "needs inputs with an element for each position, or for each row");

  for (const auto &op : launch.body->ops) {
    Level level = Level::Row;
    for (const int32_t operand : op->operands) {
      require(operand >= 0 && operand < std::ssize(levels) &&
                  levels[operand] != Level::Column,
              "has a scalar op that reads a later one, or a column's sum");
      level = std::max(level, levels[operand]);
    }
    if (op->name == "load" || op->name == "constant")
      require(op->operands.empty(), "has a load or a constant with operands");
    if (op->name == "load") {
      require(op->integer >= 0 && op->integer < std::ssize(launch.inputs),
              "loads an input that it lacks");
      if (isPerElement(*launch.inputs[op->integer]))
        level = Level::Element;
    } else if (isRowReduction(*op)) {
      level = Level::Row;
      reducesRows = true;
    } else if (op->name == "column_sum") {
      require(op->operands.size() == 1, "sums the columns of one operand");
      level = Level::Column;
      sumsColumns = true;
    }
    levels.push_back(level);
  }

  for (size_t index = 0; index < launch.outputs.size(); ++index) {
    const int32_t result = launch.body->results[index];
    require(result >= 0 && result < std::ssize(levels),
            "stores a scalar op that it lacks");
    const View &output = *launch.outputs[index];
    const int64_t count = countElements(output.shape);
    require(levels[result] == Level::Column
                ? count == checkedProduct(parts, columns)
                : isPerElement(output) ||
                      (levels[result] == Level::Row && count == rows),
            "needs outputs with an element for each position, row, or column "
            "and part");
  }
}

bool FusedForm::isPerElement(const View &view) const {
  return countElements(view.shape) == checkedProduct(rows, columns);
}

} // namespace memopt

namespace memopt::kernels::fused {

static int64_t measureLeading(const Launch &launch) {
  const int64_t rows = integerAttribute(launch, "rows");
  return rows > 1 ? rows : integerAttribute(launch, "columns");
}

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  return {{.name = "fused",
           .inputs = {{"inputs", Arity::Many}},
           .outputs = {{"outputs", Arity::Many}},
           .attributes = {{"rows", Integer},
                          {"columns", Integer},
                          {"parts", Integer}},
           .checkLaunch = decode<FusedForm>,
           .measureLeading = measureLeading}};
}

} // namespace memopt::kernels::fused
