#ifndef MEMOPT_CUDA_CUDNN_H
#define MEMOPT_CUDA_CUDNN_H

// What attention, convolutions and recurrences share of cuDNN's C interface.

#include "cuda/Kernel.h"

#include <cudnn.h>
#include <map>

#define MEMOPT_CUDNN(function, ...)                                            \
  checkCudnn(MEMOPT_FUNCTION(Cudnn, function)(__VA_ARGS__), #function)

namespace memopt::cuda {

void checkCudnn(cudnnStatus_t status, const char *call);

cudnnHandle_t createCudnnHandle(CUstream stream, Cleanups &cleanups);
cudnnDataType_t toCudnnDataType(DType type);

/// Each handle takes device memory, so families share one.
struct SharedCudnn {
  explicit SharedCudnn(Device &device)
      : handle(createCudnnHandle(device.stream(), cleanups)) {}

  Cleanups cleanups;
  cudnnHandle_t handle;
};

/// A `Plan` holds the descriptors for launches of one signature.
template <typename Plan>
class CudnnKernels final : public KernelProvider {
public:
  explicit CudnnKernels(Device &device)
      : stream(device.stream()), handle(device.share<SharedCudnn>().handle) {}

  Kernel prepare(const Launch &launch) override {
    Plan &plan =
        plans.try_emplace(signatureOf(launch), handle, launch).first->second;
    return [this, &plan](std::span<Address> addresses, int64_t) {
      plan.run(addresses, stream);
    };
  }

  bool needsRehearsal() const override { return true; }
  const void *sharedState() const override { return handle; }

private:
  CUstream stream;
  cudnnHandle_t handle;
  std::map<std::string, Plan> plans;
};

} // namespace memopt::cuda

#endif
