// Here a copy or a collective ends at once, which leaves nothing to await.

#include "cpu/Kernel.h"

#include <cstring>

namespace memopt::cpu::transfer {

void run(const Call &call) {
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    const Tensor &input = call.inputs[index];
    const Tensor &output = call.outputs[index];
    const std::span from(input.data, bytesOf(*input.view));
    const std::span to(output.data, bytesOf(*output.view));
    if (isCopy(call.launch.kernel))
      std::memcpy(to.data(), from.data(), call.shorten(std::ssize(from)));
    else if (call.launch.kernel == kAllGather)
      call.peers.allGather(from, to);
    else
      call.peers.sum(from, to, input.view->dtype);
  }
}

} // namespace memopt::cpu::transfer
