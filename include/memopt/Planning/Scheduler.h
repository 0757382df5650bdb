#ifndef MEMOPT_PLANNING_SCHEDULER_H
#define MEMOPT_PLANNING_SCHEDULER_H

#include "memopt/Planning/Anneal.h"

namespace memopt::planning {

/// A schedule with what it takes.
struct Plan {
  Schedule schedule;
  /// The packed arena, with the steps' overhead.
  int64_t bytes = INT64_MAX;
  double seconds = 0;
};

/// Orders, repeats and offloads, for the fastest plan within the limits; if
/// none is found, the smallest. Any limit from the size of that one up is met.
///
/// A quick search is greedy. A thorough one also anneals, and packs harder.
Plan findPlan(const Problem &problem, const Limits &limits, Care care);

/// The cheapest schedule found whose live bytes stay within a limit, or else
/// the one that came nearest. It gets as many moves of annealing as it is
/// given.
Schedule fitLiveBytes(const Problem &problem, int64_t limit, int64_t moves);

} // namespace memopt::planning

#endif
