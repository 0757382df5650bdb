#include "base/Error.h"
#include "cpu/Kernel.h"
#include "format/Quantization.h"

namespace memopt::cpu {

void runDequantize(const Call &call) {
  constexpr int64_t kWeightsPerTask = 16384;
  const QuantizedLayout layout(call.launch);
  call.threads.forEach(
      ceilDiv(layout.count, kWeightsPerTask), [&](int64_t task) {
        const int64_t first = task * kWeightsPerTask;
        thread_local std::vector<float> weights;
        weights.resize(std::min(kWeightsPerTask, layout.count - first));
        dequantize(layout, call.inputs[0].data, first, weights);
        call.outputs[0].store(first, std::ssize(weights), weights.data(),
                              DType::F32);
      });
}

} // namespace memopt::cpu
