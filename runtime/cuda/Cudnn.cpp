#include "cuda/Cudnn.h"

#include "base/Error.h"

#include <array>

namespace memopt::cuda {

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

} // namespace memopt::cuda
