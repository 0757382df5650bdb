#ifndef MEMOPT_CPU_KERNEL_H
#define MEMOPT_CPU_KERNEL_H

#include "base/ThreadPool.h"
#include "cpu/Tensor.h"
#include "kernels/Contract.h"
#include "ranks/Peers.h"

namespace memopt::cpu {

/// What each family's `run` takes, for a launch that keeps its contract. A
/// kernel keeps its tensors in the arena. It computes in float, in tiles that
/// belong to the thread and stand in for a GPU's registers and shared memory.
struct Call {
  const Launch &launch;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  ThreadPool &threads;
  Peers &peers;
  int64_t used = 0;

  int64_t shorten(int64_t size) const {
    return memopt::shorten(launch, used, size);
  }
};

} // namespace memopt::cpu

#endif
