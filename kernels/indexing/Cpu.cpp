#include "cpu/Kernel.h"
#include "kernels/indexing/Contract.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace memopt::cpu::indexing {

/// Visits each of the rows that run, with the row of the table that its index
/// names, counting from the end if that is negative; -1 if there is none.
template <typename Visitor>
static void forEachRow(const Call &call, const IndexingForm &form,
                       const Visitor &visit) {
  for (int64_t row = 0; row < form.outer * call.shorten(form.indices); ++row) {
    int64_t index = 0;
    call.inputs[1].load(form.isBatched ? row : row % form.indices, 1, &index,
                        DType::I64);
    index += index < 0 ? form.entries : 0;
    visit(row, index >= 0 && index < form.entries
                   ? row / form.indices * form.entries + index
                   : -1);
  }
}

static void runGather(const Call &call) {
  const Tensor &table = call.inputs[0];
  const Tensor &rows = call.outputs[0];
  const IndexingForm form(call.launch);
  // NaN makes the step skip, where a clamped index would train on a wrong row.
  const float missing = isFloat(rows.view->dtype) ? NAN : 0;
  forEachRow(call, form, [&](int64_t row, int64_t entry) {
    if (entry < 0)
      rows.store(row * form.inner, form.inner, &missing, DType::F32, 0);
    else
      rows.store(row * form.inner, form.inner, table.at(entry * form.inner),
                 table.view->dtype);
  });
}

static void runScatterAdd(const Call &call) {
  const Tensor &rows = call.inputs[0];
  const Tensor &table = call.outputs[0];
  const IndexingForm form(call.launch);
  const int64_t skipped = integerAttribute(call.launch, "padding_index");
  std::memset(table.data, 0, bytesOf(*table.view));
  thread_local std::vector<float> storage;
  float *terms = makeMatrix(storage, 1, form.inner).data;
  forEachRow(call, form, [&](int64_t row, int64_t entry) {
    if (entry < 0 || entry % form.entries == skipped)
      return;
    rows.load(row * form.inner, form.inner, terms, DType::F32);
    auto *sums = reinterpret_cast<float *>(table.at(entry * form.inner));
    std::transform(terms, terms + form.inner, sums, sums, std::plus<>());
  });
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
    for (int64_t row = 0; row < call.shorten(outer); ++row)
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
