#ifndef MEMOPT_CPU_KERNEL_H
#define MEMOPT_CPU_KERNEL_H

#include "base/Error.h"
#include "base/ThreadPool.h"
#include "cpu/Tensor.h"
#include "kernels/Contract.h"
#include "ranks/Peers.h"

namespace memopt::cpu {

struct Call {
  const Launch &launch;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  ThreadPool &threads;
  Peers &peers;
};

// A kernel keeps its tensors in the arena. It computes in float, in tiles that
// belong to the thread and stand in for a GPU's registers and shared memory.
void runAttention(const Call &call);
void runConcat(const Call &call);
void runConvolution(const Call &call);
void runCumulativeSum(const Call &call);
void runDequantize(const Call &call);
void runFused(const Call &call);
void runGather(const Call &call);
void runMatmul(const Call &call);
void runPool(const Call &call);
void runRecurrence(const Call &call);
void runScatterAdd(const Call &call);
void runSquaredNorm(const Call &call);

} // namespace memopt::cpu

#endif
