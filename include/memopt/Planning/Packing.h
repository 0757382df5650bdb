#ifndef MEMOPT_PLANNING_PACKING_H
#define MEMOPT_PLANNING_PACKING_H

#include <cstdint>
#include <span>
#include <vector>

namespace memopt::planning {

/// A buffer that is live for lower <= t < upper. One that has no bytes or is
/// never live takes no room, and gets offset 0. The sizes of a problem must sum
/// to less than 2^62.
struct Interval {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t size = 0;
};

struct Packing {
  std::vector<int64_t> offsets;
  int64_t size = 0;
};

/// The peak of live bytes. No packing is smaller.
int64_t measureLoad(std::span<const Interval> buffers);

/// Gives offsets so that buffers that are live together do not overlap. Each
/// offset is a sum of sizes, so aligned sizes give aligned offsets.
///
/// This is the best of a few greedy passes, in near-linear time. It is near the
/// load when few buffers are large, as in a model, and weak on tight puzzles.
Packing pack(std::span<const Interval> buffers);

/// Searches on from pack() until a packing fits `capacity` or `effort` is
/// spent. Returns the smallest that it found, which may not fit.
///
/// Effort counts work, about a microsecond a unit, so the result depends on the
/// arguments alone.
Packing packWithin(std::span<const Interval> buffers, int64_t capacity,
                   int64_t effort);

} // namespace memopt::planning

#endif
