#include "cpu/Kernel.h"
#include "kernels/dequantize/Contract.h"

#include <algorithm>

namespace memopt::cpu::dequantize {

static Matrix readFactor(const Tensor &factor, std::vector<float> &storage) {
  const Dimensions &shape = factor.view->shape;
  return readMatrix(factor, 0, {nullptr, shape[0], shape[1], shape[1]},
                    storage);
}

void run(const Call &call) {
  constexpr int64_t kWeightsPerTask = 65536;
  const DequantizeForm form(call.launch);
  std::vector<float> upValues;
  std::vector<float> downValues;
  const bool isAdapted = form.rank > 0;
  const Matrix up = isAdapted ? readFactor(call.inputs[1], upValues) : Matrix();
  const Matrix down =
      isAdapted ? readFactor(call.inputs[2], downValues) : Matrix();
  // An adapter is added to whole rows.
  const int64_t each =
      isAdapted ? ceilDiv(kWeightsPerTask, form.columns) * form.columns
                : kWeightsPerTask;
  call.threads.forEach(ceilDiv(form.count, each), [&](int64_t task) {
    const int64_t first = task * each;
    thread_local std::vector<float> weights;
    weights.resize(std::min(each, form.count - first));
    memopt::dequantize(form, call.inputs[0].data, first, weights);
    if (isAdapted) {
      const int64_t rows = std::ssize(weights) / form.columns;
      multiply({up.row(first / form.columns), rows, form.rank, form.rank}, down,
               {weights.data(), rows, form.columns, form.columns}, form.scale,
               1);
    }
    call.outputs[0].store(first, std::ssize(weights), weights.data(),
                          DType::F32);
  });
}

} // namespace memopt::cpu::dequantize
