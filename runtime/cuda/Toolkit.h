#ifndef MEMOPT_CUDA_TOOLKIT_H
#define MEMOPT_CUDA_TOOLKIT_H

#include "base/Error.h"
#include "cuda/HostMemory.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace memopt::cuda {

struct Gpu {
  std::string name;
  /// 90 for sm_90.
  int architecture = 0;
  int multiprocessors = 0;
  int threadsPerMultiprocessor = 0;
  int64_t memoryBytes = 0;
  /// The most shared memory that a block can ask for.
  int64_t sharedBytes = 0;
};

/// 0 is the CPU's.
inline void refuseIfKepler(const std::string &name, int64_t architecture) {
  constexpr int64_t kMaxwell = 50;
  if (architecture > 0 && architecture < kMaxwell)
    fail("the ", name, " is sm_", architecture,
         ", and memopt needs sm_50 or later: CUDA 12 and cuDNN 9 run on no "
         "Kepler card, such as the K80");
}

/// What NCCL 2.28 holds on a card. Its kernels make the driver reserve stack
/// for every thread that the chip can hold, and most of the rest is their code.
constexpr int64_t estimateNcclBytes(int64_t residentThreads) {
  return ceilDiv(1736 * residentThreads + 212 * kMiB, 2 * kMiB) * 2 * kMiB;
}

/// One of the visible GPUs. This makes no context, so it takes no device
/// memory.
std::optional<Gpu> findGpu(int ordinal = 0);

/// Whether NVRTC can be loaded, and knows such a card. It needs no GPU.
bool canCompile(int architecture);

std::vector<uint8_t> compileToCubin(const std::string &source,
                                    int architecture);

/// All that a cubin depends on but its source: NVRTC's version and options.
std::string describeCompilation(int architecture);

} // namespace memopt::cuda

#endif
