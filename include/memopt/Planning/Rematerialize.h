#ifndef MEMOPT_PLANNING_REMATERIALIZE_H
#define MEMOPT_PLANNING_REMATERIALIZE_H

#include "memopt/Planning/Schedule.h"

#include <functional>

namespace memopt::planning {

/// Recomputes tensors until the packed schedule takes at most `limitFor(its
/// number of steps)` bytes. If none does, returns the smallest one found.
///
/// The search is greedy: at the peak, it drops what frees the most bytes for
/// the least cost. Its path does not depend on the limit, so the size of the
/// smallest schedule is a limit that can be met. It never undoes a move, and so
/// misses trades that only pay off together.
Schedule rematerialize(const Problem &problem,
                       const std::function<int64_t(size_t)> &limitFor);

} // namespace memopt::planning

#endif
