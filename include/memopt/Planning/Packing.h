#ifndef MEMOPT_PLANNING_PACKING_H
#define MEMOPT_PLANNING_PACKING_H

#include <cstdint>
#include <span>
#include <vector>

namespace memopt::planning {

/// A buffer that is live for lower <= t < upper.
struct Interval {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t size = 0;
};

struct Packing {
  std::vector<int64_t> offsets;
  int64_t size = 0;
};

/// Gives offsets so that buffers that are live together do not overlap. Each
/// offset is a sum of sizes, so aligned sizes give aligned offsets.
///
/// This is first fit under a few orders. It is near the peak of live bytes when
/// few buffers are large, as in a model, and is weak on tight puzzles.
Packing pack(std::span<const Interval> buffers);

} // namespace memopt::planning

#endif
