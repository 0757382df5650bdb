#ifndef MEMOPT_TRANSFORMS_SCHEDULE_SCHEDULEWRITER_H
#define MEMOPT_TRANSFORMS_SCHEDULE_SCHEDULEWRITER_H

#include "memopt/Analysis/Storage.h"

namespace memopt {

/// Writes a block's kernels again in the order of a schedule. The model's
/// problem may have gained optional copies and waits.
void writeSchedule(mlir::Block &block, const StorageModel &model,
                   const planning::Schedule &schedule);

} // namespace memopt

#endif
