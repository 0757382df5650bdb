#include "cuda/Cudnn.h"

#include "base/Error.h"

#include <array>
#include <map>

namespace memopt::cuda {
namespace {

class CudnnKernels final : public KernelProvider {
public:
  explicit CudnnKernels(Device &device) : stream(device.stream()) {
    handle = createCudnnHandle(stream, cleanups);
  }

  Kernel prepare(const Launch &launch) override {
    std::unique_ptr<CudnnPlan> &plan = plans[signatureOf(launch)];
    if (!plan)
      plan = launch.kernel.starts_with("recurrence")
                 ? planRecurrence(handle, launch)
                 : planConvolution(handle, launch);
    return [this, &plan](std::span<Address> addresses) {
      plan->run(addresses, stream);
    };
  }

  bool needsRehearsal() const override { return true; }

private:
  CUstream stream;
  Cleanups cleanups;
  cudnnHandle_t handle = nullptr;
  std::map<std::string, std::unique_ptr<CudnnPlan>> plans;
};

} // namespace

void checkCudnn(cudnnStatus_t status, const char *call) {
  if (status == CUDNN_STATUS_SUCCESS)
    return;
  std::array<char, 512> reason{};
  MEMOPT_FUNCTION(Cudnn, cudnnGetLastErrorString)(reason.data(), reason.size());
  fail(call, " failed: ", MEMOPT_FUNCTION(Cudnn, cudnnGetErrorString)(status),
       " ", reason.data());
}

cudnnHandle_t createCudnnHandle(CUstream stream, Cleanups &cleanups) {
  // cuDNN opens these by their bare names, which works once they are loaded.
  for (const Library library :
       {Library::Runtime, Library::Nvrtc, Library::CublasLt})
    open(library);
  cudnnHandle_t handle = nullptr;
  MEMOPT_CUDNN(cudnnCreate, &handle);
  cleanups.add(MEMOPT_FUNCTION(Cudnn, cudnnDestroy), handle);
  MEMOPT_CUDNN(cudnnSetStream, handle, stream);
  return handle;
}

cudnnDataType_t toCudnnDataType(DType type) {
  if (type == DType::BF16)
    return CUDNN_DATA_BFLOAT16;
  return type == DType::F16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT;
}

std::unique_ptr<KernelProvider> createCudnnKernels(Device &device) {
  return std::make_unique<CudnnKernels>(device);
}

} // namespace memopt::cuda
