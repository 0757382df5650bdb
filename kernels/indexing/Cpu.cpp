#include "cpu/Kernel.h"
#include "kernels/indexing/Contract.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace memopt::cpu::indexing {

/// The entry that an index names, counting from the end if it is negative, or
/// -1 if there is none.
static int64_t entryAt(const Tensor &indices, int64_t position,
                       int64_t entries) {
  int64_t index = 0;
  indices.load(position, 1, &index, DType::I64);
  index += index < 0 ? entries : 0;
  return index >= 0 && index < entries ? index : -1;
}

static void runGather(const Call &call) {
  const Tensor &table = call.inputs[0];
  const Tensor &rows = call.outputs[0];
  const IndexingForm form(call.launch);
  // NaN makes the step skip, where a clamped index would train on a wrong row.
  const float missing = isFloat(rows.view->dtype) ? NAN : 0;
  for (int64_t position = 0; position < form.indices; ++position) {
    const int64_t entry = entryAt(call.inputs[1], position, form.entries);
    for (int64_t outer = 0; outer < form.outer; ++outer) {
      const int64_t first = (outer * form.indices + position) * form.inner;
      if (entry < 0)
        rows.store(first, form.inner, &missing, DType::F32, 0);
      else
        rows.store(first, form.inner,
                   table.at((outer * form.entries + entry) * form.inner),
                   table.view->dtype);
    }
  }
}

static void runScatterAdd(const Call &call) {
  const Tensor &rows = call.inputs[0];
  const Tensor &table = call.outputs[0];
  const IndexingForm form(call.launch);
  const int64_t skipped = integerAttribute(call.launch, "padding_index");
  std::memset(table.data, 0, bytesOf(*table.view));
  thread_local std::vector<float> storage;
  float *row = makeMatrix(storage, 1, form.inner).data;
  for (int64_t position = 0; position < form.indices; ++position) {
    const int64_t entry = entryAt(call.inputs[1], position, form.entries);
    if (entry < 0 || entry == skipped)
      continue;
    for (int64_t outer = 0; outer < form.outer; ++outer) {
      rows.load((outer * form.indices + position) * form.inner, form.inner, row,
                DType::F32);
      auto *sums = reinterpret_cast<float *>(
          table.at((outer * form.entries + entry) * form.inner));
      std::transform(row, row + form.inner, sums, sums, std::plus<>());
    }
  }
}

static void runConcat(const Call &call) {
  const int64_t axis = integerAttribute(call.launch, "axis");
  const Tensor &result = call.outputs[0];
  const std::span shape(result.view->shape);
  const int64_t outer = countElements(shape.first(axis));
  const int64_t width = countElements(shape.subspan(axis));
  int64_t start = 0;
  for (const Tensor &input : call.inputs) {
    const int64_t part = countElements(input.view->shape) / outer;
    for (int64_t row = 0; row < outer; ++row)
      input.load(row * part, part, result.at(row * width + start),
                 result.view->dtype);
    start += part;
  }
}

void run(const Call &call) {
  if (call.launch.kernel == kConcat)
    runConcat(call);
  else
    (call.launch.kernel == kGather ? runGather : runScatterAdd)(call);
}

} // namespace memopt::cpu::indexing
