#ifndef MEMOPT_CUDA_KERNEL_H
#define MEMOPT_CUDA_KERNEL_H

#include "cuda/Device.h"

namespace memopt::cuda {

/// Puts a launch on the stream, given the addresses of its views. It allocates
/// nothing and waits for nothing, so it can be captured in a graph.
using Kernel = std::function<void(std::span<Address>)>;

/// A source of kernels. Preparing one loads its code and checks that its
/// workspace suffices. Kernels must not outlive their provider.
class KernelProvider {
public:
  virtual ~KernelProvider() = default;
  virtual Kernel prepare(const Launch &launch) = 0;
  /// Whether a kernel sets itself up in its first run, which therefore must not
  /// be captured. Such a kernel can run on any bytes.
  virtual bool needsRehearsal() const { return false; }
  /// Whether two of its kernels may run at once.
  virtual bool isReentrant() const { return false; }
  /// Whether a prepared launch touches the workspace that was planned for it.
  virtual bool usesWorkspace(const Launch & /*launch*/) const { return true; }
};

std::unique_ptr<KernelProvider> createGeneratedKernels(Device &device,
                                                       const Program &program);
std::unique_ptr<KernelProvider> createMatmulKernels(Device &device);
std::unique_ptr<KernelProvider> createAttentionKernels(Device &device);
/// Convolutions and recurrences.
std::unique_ptr<KernelProvider> createCudnnKernels(Device &device);
std::unique_ptr<KernelProvider> createCopyKernels(Device &device);

inline int64_t workspaceBytesOf(const Launch &launch) {
  return launch.workspace ? bytesOf(*launch.workspace) : 0;
}

/// Equal for launches that differ only in their addresses.
std::string signatureOf(const Launch &launch);

/// The largest power of two, up to kAlignment, that divides a view's address.
uint32_t alignmentOf(const View &view);

} // namespace memopt::cuda

#endif
