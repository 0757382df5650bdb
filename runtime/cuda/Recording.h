#ifndef MEMOPT_CUDA_RECORDING_H
#define MEMOPT_CUDA_RECORDING_H

#include "cuda/Device.h"

namespace memopt::cuda {

/// The work that `enqueue` puts on a device's stream, recorded and not run.
/// Recording loads the kernels, which libraries do lazily.
class Recording {
public:
  Recording(const Device &device, const std::function<void()> &enqueue);

  /// Makes it ready to be replayed, which takes device memory for each launch.
  void upload();
  void replay() const;

private:
  CUstream stream;
  Cleanups cleanups;
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
};

} // namespace memopt::cuda

#endif
