#include "Overlap.h"

#include "format/Program.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"
#include "memopt/Support/Target.h"

using namespace mlir;

namespace memopt {

void overlapUpload(OwningOpRef<ModuleOp> &planned, int64_t limit,
                   function_ref<OwningOpRef<ModuleOp>(int64_t)> planFor) {
  const MemoryReport waiting(*planned);
  if (waiting.runningBytes > limit || waiting.batchBytes < kLargeBatchBytes ||
      waiting.uploadSeconds < waiting.stepSeconds / 100)
    return;
  const int64_t rest = limit - roundToPages(waiting.batchBytes);
  OwningOpRef<ModuleOp> other =
      waiting.runningBytes <= rest ? planned->clone() : planFor(rest);
  setInteger(*other, attributes::kInbox, waiting.batchBytes);
  if (const MemoryReport report(*other);
      report.runningBytes <= limit && report.stepSeconds < waiting.stepSeconds)
    planned = std::move(other);
}

void overlapKernels(ModuleOp planned, int64_t limit) {
  // On an H100, branches add up to 24 KiB to what a graph holds for a launch.
  constexpr int64_t kBytesPerLaunch = int64_t{28} * 1024;
  int64_t launches = 0;
  for (exec::EntryOp entry : planned.getOps<exec::EntryOp>())
    if (entries::kindOf(entry.getSymName()) == entries::kTrain)
      entry.walk(
          [&](exec::LaunchOp launch) { launches += exec::turnsOf(launch); });
  const int64_t bytes = roundToPages(launches * kBytesPerLaunch);
  if (Target::of(planned).isGpu() &&
      MemoryReport(planned).runningBytes + bytes <= limit)
    setInteger(planned, attributes::kBranches, bytes);
}

} // namespace memopt
