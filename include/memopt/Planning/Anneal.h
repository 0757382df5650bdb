#ifndef MEMOPT_PLANNING_ANNEAL_H
#define MEMOPT_PLANNING_ANNEAL_H

#include "memopt/Planning/Schedule.h"

namespace memopt::planning {

struct Limits {
  /// For the live bytes or the packed arena, with the steps' overhead.
  int64_t bytes = 0;
  int64_t hostBytes = 0;
};

/// Looks for the cheapest schedule whose live bytes stay within a limit, by
/// simulated annealing over adding, removing and moving steps (FastSA; Xu et
/// al., NeurIPS 2023). If it finds none, it returns the one that came nearest.
/// It counts moves and never reads a clock, so its result is reproducible.
/// At a `heat` of 1 it starts by accepting the cost of an average step freely.
/// Neither schedule has waits.
Schedule anneal(const Problem &problem, const Schedule &start,
                const Limits &limits, int64_t moves, double heat);

} // namespace memopt::planning

#endif
