#ifndef MEMOPT_CUDA_BATCHPIPE_H
#define MEMOPT_CUDA_BATCHPIPE_H

#include "cuda/Device.h"

namespace memopt::cuda {

/// Takes a batch from pinned host memory to the inputs. With an inbox on the
/// device, the upload overlaps the step that is running.
class BatchPipe final : public BatchChannel {
public:
  /// `inbox` is null, or has `size` bytes.
  BatchPipe(Device &device, int64_t size, Address inbox);

  std::span<std::byte> takeRoom() override;
  void send() override;
  void deliver(Address to, int64_t offset, int64_t size) override;

private:
  Device &device;
  Cleanups cleanups;
  CUstream uploads;
  CUevent uploaded;
  CUevent delivered;
  Address inbox;
  std::span<std::byte> room;
};

} // namespace memopt::cuda

#endif
