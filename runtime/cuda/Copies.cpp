// Spills and fetches, each direction on a stream of its own.

#include "cuda/Kernel.h"

#include <map>

namespace memopt::cuda {
namespace {

class CopyKernels final : public KernelProvider {
public:
  explicit CopyKernels(Device &device)
      : kernels(device.stream()), toHost(makeStream()), toDevice(makeStream()),
        ready(makeEvent()) {}

  Kernel prepare(const Launch &launch) override {
    if (launch.kernel == kAwait)
      return [this](std::span<Address> addresses) {
        MEMOPT_DRIVER(cuStreamWaitEvent, kernels, arrivalAt(addresses[1]), 0);
      };
    return [this, stream = launch.kernel == kSpill ? toHost : toDevice,
            size = bytesOf(*launch.inputs[0])](std::span<Address> addresses) {
      // Earlier kernels may still write the source, or use the destination.
      MEMOPT_DRIVER(cuEventRecord, ready, kernels);
      MEMOPT_DRIVER(cuStreamWaitEvent, stream, ready, 0);
      MEMOPT_DRIVER(cuMemcpyAsync, toDevicePointer(addresses[1]),
                    toDevicePointer(addresses[0]), size, stream);
      MEMOPT_DRIVER(cuEventRecord, arrivalAt(addresses[1]), stream);
    };
  }

private:
  CUstream makeStream() {
    CUstream stream = nullptr;
    MEMOPT_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    cleanups.add(MEMOPT_FUNCTION(Driver, cuStreamDestroy), stream);
    return stream;
  }

  CUevent makeEvent() {
    CUevent event = nullptr;
    MEMOPT_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    cleanups.add(MEMOPT_FUNCTION(Driver, cuEventDestroy), event);
    return event;
  }

  /// No two running copies have the same destination.
  CUevent arrivalAt(Address destination) {
    CUevent &event = arrivals[destination];
    event = event ? event : makeEvent();
    return event;
  }

  Cleanups cleanups;
  CUstream kernels;
  CUstream toHost;
  CUstream toDevice;
  CUevent ready;
  std::map<Address, CUevent> arrivals;
};

} // namespace

std::unique_ptr<KernelProvider> createCopyKernels(Device &device) {
  return std::make_unique<CopyKernels>(device);
}

} // namespace memopt::cuda
