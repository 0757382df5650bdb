#ifndef MEMOPT_TRANSFORMS_SCHEDULE_SLOWPATHS_H
#define MEMOPT_TRANSFORMS_SCHEDULE_SLOWPATHS_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// Has the report name the modules whose kernels are far slower than others
/// could be, where that matters to a step of this length.
void noteSlowPaths(graph::EntryOp entry, double stepSeconds);

} // namespace memopt

#endif
