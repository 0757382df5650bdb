#ifndef MEMOPT_EXECUTOR_LANES_H
#define MEMOPT_EXECUTOR_LANES_H

#include <array>
#include <cstdint>
#include <vector>

namespace memopt {

/// Deals a sequence of launches to a few lanes that run side by side. Two keep
/// their order if one writes bytes that the other uses, so results and the plan
/// of memory stay what they were.
class Lanes {
public:
  static constexpr int kCount = 4;

  struct Access {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    bool writes = false;
  };
  /// A launch with this runs after all before it, and before all after it.
  static constexpr Access kEverything = {0, UINTPTR_MAX, true};

  /// Takes the next launch, and gives the earlier ones that it must wait for,
  /// without those that these imply. Launches count from 0.
  std::vector<int64_t> add(std::vector<Access> accesses);

private:
  /// A launch of each lane, or -1.
  using Front = std::array<int64_t, kCount>;
  struct Placed {
    std::vector<Access> accesses;
    int lane = 0;
    /// The latest that have ended when it has.
    Front ended{};
  };

  int64_t findLastConflict(int lane, const std::vector<Access> &accesses) const;
  int64_t lastOf(int lane) const;

  std::vector<Placed> placed;
  std::array<std::vector<int64_t>, kCount> lanes;
};

} // namespace memopt

#endif
