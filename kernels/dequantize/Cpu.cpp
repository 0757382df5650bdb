#include "cpu/Kernel.h"
#include "kernels/dequantize/Contract.h"

namespace memopt::cpu::dequantize {

void run(const Call &call) {
  constexpr int64_t kWeightsPerTask = 16384;
  const DequantizeForm layout(call.launch);
  call.threads.forEach(
      ceilDiv(layout.count, kWeightsPerTask), [&](int64_t task) {
        const int64_t first = task * kWeightsPerTask;
        thread_local std::vector<float> weights;
        weights.resize(std::min(kWeightsPerTask, layout.count - first));
        memopt::dequantize(layout, call.inputs[0].data, first, weights);
        call.outputs[0].store(first, std::ssize(weights), weights.data(),
                              DType::F32);
      });
}

} // namespace memopt::cpu::dequantize
