#include "cuda/TimedRecording.h"

#include "base/Error.h"

#include <algorithm>
#include <nvtx3/nvToolsExt.h>

namespace memopt::cuda {

TimedRecording::TimedRecording(const Device &device,
                               std::span<const Step> steps,
                               const std::function<void(const Step &)> &enqueue)
    : device(device), recording(device, [&] {
        recordEvent();
        recordEvent();
        for (const Step &step : steps) {
          nvtxRangePushA(
              concat(step.launch->kernel, " ", step.launch->label).c_str());
          enqueue(step);
          nvtxRangePop();
          recordEvent();
        }
      }) {
  recording.upload();
}

void TimedRecording::recordEvent() {
  CUevent &event = events.emplace_back();
  MEMOPT_DRIVER(cuEventCreate, &event, CU_EVENT_DEFAULT);
  cleanups.add(MEMOPT_FUNCTION(Driver, cuEventDestroy), event);
  // Without the flag, a captured event only orders streams and has no time.
  MEMOPT_DRIVER(cuEventRecordWithFlags, event, device.stream(),
                CU_EVENT_RECORD_EXTERNAL);
}

std::vector<double> TimedRecording::replay() const {
  nvtxRangePushA("step");
  recording.replay();
  device.synchronize();
  nvtxRangePop();
  const auto secondsBefore = [&](size_t index) {
    float milliseconds = 0;
    MEMOPT_DRIVER(cuEventElapsedTime, &milliseconds, events[index - 1],
                  events[index]);
    return milliseconds / 1e3;
  };
  const double eventCost = secondsBefore(1);
  std::vector<double> seconds;
  for (size_t index = 2; index < events.size(); ++index)
    seconds.push_back(std::max(secondsBefore(index) - eventCost, 0.0));
  return seconds;
}

} // namespace memopt::cuda
