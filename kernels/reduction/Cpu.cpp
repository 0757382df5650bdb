#include "cpu/Kernel.h"
#include "kernels/reduction/Contract.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace memopt::cpu::reduction {

template <typename Sum>
static void accumulateRows(const Call &call, DType type) {
  const View &view = *call.outputs[0].view;
  const int64_t width = view.shape.back();
  const bool reverse = flagAttribute(call.launch, "reverse");
  thread_local std::vector<Sum> row;
  row.resize(width);
  for (int64_t first = 0; first < countElements(view.shape); first += width) {
    call.inputs[0].load(first, width, row.data(), type);
    if (reverse)
      std::partial_sum(row.rbegin(), row.rend(), row.rbegin());
    else
      std::partial_sum(row.begin(), row.end(), row.begin());
    call.outputs[0].store(first, width, row.data(), type);
  }
}

static void runCumulativeSum(const Call &call) {
  if (isFloat(call.outputs[0].view->dtype))
    accumulateRows<float>(call, DType::F32);
  else
    accumulateRows<int64_t>(call, DType::I64);
}

static void runSquaredNorm(const Call &call) {
  std::vector<double> sums(call.inputs.size());
  call.threads.forEach(std::ssize(sums), [&](int64_t index) {
    const Tensor &input = call.inputs[index];
    const int64_t total = countElements(input.view->shape);
    std::array<float, 1024> tile{};
    double sum = 0;
    for (int64_t first = 0; first < total; first += std::ssize(tile)) {
      const int64_t count = std::min(std::ssize(tile), total - first);
      input.load(first, count, tile.data(), DType::F32);
      for (const double value : std::span(tile).first(count))
        sum += value * value;
    }
    sums[index] = sum;
  });
  const double total = std::accumulate(sums.begin(), sums.end(), 0.0);
  call.outputs[0].store(0, 1, &total, DType::F64);
}

void run(const Call &call) {
  (call.launch.kernel == kSquaredNorm ? runSquaredNorm
                                      : runCumulativeSum)(call);
}

} // namespace memopt::cpu::reduction
