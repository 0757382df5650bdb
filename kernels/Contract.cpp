#include "kernels/Contract.h"

#include "base/Error.h"

#include <algorithm>

namespace memopt {

using Shape = std::vector<int64_t>;

void requireForm(const Launch &launch, bool holds) {
  if (!holds)
    fail("the program is corrupt: the operands of a '", launch.kernel,
         "' launch do not suit that kernel");
}

static MatmulForm::Strides stridesOf(const Launch &launch, const View &view) {
  const size_t rank = view.shape.size();
  MatmulForm::Strides strides{0, view.strides[rank - 2],
                              view.strides[rank - 1]};
  int64_t inner = 1;
  for (size_t axis = rank - 2; axis-- > 0;) {
    if (view.shape[axis] == 1)
      continue;
    if (inner == 1)
      strides.batch = view.strides[axis];
    requireForm(launch, view.strides[axis] == strides.batch * inner);
    inner *= view.shape[axis];
  }
  return strides;
}

MatmulForm::MatmulForm(const Launch &launch) {
  const bool adds = launch.inputs.size() == 3;
  hasBias = adds && launch.inputs[2]->shape.size() == 1;
  hasAddend = adds && !hasBias;
  requireForm(launch, launch.inputs.size() == (adds ? 3 : 2) &&
                          launch.outputs.size() == 1);
  const View &result = *launch.outputs[0];
  const size_t rank = result.shape.size();
  requireForm(launch, rank >= 2 && launch.inputs[0]->shape.size() == rank);
  rows = result.shape[rank - 2];
  columns = result.shape[rank - 1];
  depth = launch.inputs[0]->shape[rank - 1];
  batch = countElements(result.shape) / (rows * columns);
  dtype = launch.inputs[0]->dtype;
  resultType = result.dtype;
  std::vector<Shape> shapes = {result.shape, result.shape,
                               hasBias ? Shape{columns} : result.shape};
  shapes[0][rank - 1] = shapes[1][rank - 2] = depth;
  for (size_t index = 0; index < launch.inputs.size(); ++index)
    requireForm(launch, launch.inputs[index]->shape == shapes[index] &&
                            launch.inputs[index]->dtype ==
                                (index < 2 ? dtype : resultType));
  requireForm(launch, (resultType == dtype || resultType == DType::F32) &&
                          (!adds || isDense(*launch.inputs[2])));
  lhs = stridesOf(launch, *launch.inputs[0]);
  rhs = stridesOf(launch, *launch.inputs[1]);
}

IndexingForm::IndexingForm(const Launch &launch, const View &table,
                           const View &rows) {
  const int64_t axis = integerAttribute(launch, "axis");
  requireForm(launch, axis >= 0 && axis < std::ssize(table.shape));
  const std::span shape(table.shape);
  outer = countElements(shape.first(axis));
  entries = shape[axis];
  inner = countElements(shape.subspan(axis + 1));
  indices = countElements(launch.inputs[1]->shape);
  requireForm(launch, isDense(table) && isDense(rows) &&
                          isDense(*launch.inputs[1]) &&
                          countElements(rows.shape) ==
                              checkedProduct(outer * inner, indices));
}

FusedForm::FusedForm(const Launch &launch)
    : rows(integerAttribute(launch, "rows")),
      columns(integerAttribute(launch, "columns")),
      parts(integerAttribute(launch, "parts")) {
  requireForm(launch, launch.body && rows > 0 && columns > 0 && parts > 0 &&
                          parts <= rows &&
                          checkedProduct(rows, columns) < INT64_MAX / 4 &&
                          launch.body->results.size() == launch.outputs.size());
  rowsPerPart = ceilDiv(rows, parts);
  for (const auto &input : launch.inputs)
    requireForm(launch,
                isPerElement(*input) || countElements(input->shape) == rows);

  for (const auto &op : launch.body->ops) {
    Level level = Level::Row;
    for (const int32_t operand : op->operands) {
      requireForm(launch, operand >= 0 && operand < std::ssize(levels) &&
                              levels[operand] != Level::Column);
      level = std::max(level, levels[operand]);
    }
    if (op->name == "load" || op->name == "constant")
      requireForm(launch, op->operands.empty());
    if (op->name == "load") {
      requireForm(launch,
                  op->integer >= 0 && op->integer < std::ssize(launch.inputs));
      if (isPerElement(*launch.inputs[op->integer]))
        level = Level::Element;
    } else if (isRowReduction(*op)) {
      level = Level::Row;
      reducesRows = true;
    } else if (op->name == "column_sum") {
      level = Level::Column;
      sumsColumns = true;
    }
    levels.push_back(level);
  }

  for (size_t index = 0; index < launch.outputs.size(); ++index) {
    const int32_t result = launch.body->results[index];
    requireForm(launch, result >= 0 && result < std::ssize(levels));
    const View &output = *launch.outputs[index];
    const int64_t count = countElements(output.shape);
    requireForm(launch,
                levels[result] == Level::Column
                    ? count == checkedProduct(parts, columns)
                    : isPerElement(output) ||
                          (levels[result] == Level::Row && count == rows));
  }
}

bool FusedForm::isPerElement(const View &view) const {
  return countElements(view.shape) == checkedProduct(rows, columns);
}

} // namespace memopt
