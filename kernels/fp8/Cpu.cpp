#include "cpu/Kernel.h"
#include "kernels/fp8/Contract.h"
#include "kernels/fp8/Rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace memopt::cpu::fp8 {
namespace {

/// As bits, whose order puts what is not finite above all else.
uint32_t findLargest(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(value)));
  return largest;
}

} // namespace

void run(const Call &call) {
  const RoundWeightForm form(call.launch);
  const int64_t tasks = form.rows / kFp8Run;
  const int64_t count = kFp8Run * form.columns;
  const auto readRows = [&](int64_t task) -> std::span<const float> {
    thread_local std::vector<float> values;
    values.resize(count);
    if (form.layout) {
      dequantize(*form.layout, call.inputs[0].data, task * count, values);
      roundTo(DType::BF16, values);
    } else {
      call.inputs[0].load(task * count, count, values.data(), DType::F32);
    }
    return values;
  };
  std::vector<uint32_t> peaks(tasks);
  call.threads.forEach(
      tasks, [&](int64_t task) { peaks[task] = findLargest(readRows(task)); });
  const float scale =
      chooseFp8Scale(std::bit_cast<float>(std::ranges::max(peaks)));
  const float inverse = 1 / scale;
  call.outputs[1].store(0, 1, &scale, DType::F32);
  call.threads.forEach(tasks, [&](int64_t task) {
    const std::span<const float> values = readRows(task);
    thread_local std::vector<std::byte> codes;
    codes.resize(count);
    std::ranges::transform(values, codes.begin(), [&](float value) {
      return std::byte{encodeFp8(value * inverse)};
    });
    if (!form.isTransposed) {
      std::ranges::copy(codes, call.outputs[0].at(task * count));
      return;
    }
    std::byte *const first = call.outputs[0].at(task * kFp8Run);
    for (int64_t column = 0; column < form.columns; ++column)
      for (int64_t row = 0; row < kFp8Run; ++row)
        first[column * form.rows + row] = codes[row * form.columns + column];
  });
}

} // namespace memopt::cpu::fp8
