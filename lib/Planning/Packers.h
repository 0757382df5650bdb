#ifndef MEMOPT_PLANNING_PACKERS_H
#define MEMOPT_PLANNING_PACKERS_H

#include "memopt/Planning/Packing.h"

#include <algorithm>
#include <optional>

/// The algorithms behind pack() and packWithin().
namespace memopt::planning::packers {

/// A buffer that is live in the sections begin <= s < end.
struct Item {
  int begin = 0;
  int end = 0;
  int64_t size = 0;
  /// Its index among the caller's buffers.
  int buffer = 0;
};

/// The buffers that take room, with time cut into the fewest sections that
/// keep which of them are live together.
struct Lifetimes {
  explicit Lifetimes(std::span<const Interval> buffers);

  int countItems() const { return static_cast<int>(items.size()); }
  int countSections() const { return static_cast<int>(loads.size()); }

  /// Sorted by `begin`. The packers' offsets are in this order.
  std::vector<Item> items;
  std::vector<int64_t> loads;
  /// The first item that begins in each section, and then the count of items.
  std::vector<int> firstItems;
  int64_t peak = 0;
};

/// Indices of all items, the most urgent first.
using Order = std::vector<int>;

/// Work that is left, in steps of about a nanosecond.
struct Budget {
  void spend(int64_t count) { steps -= count; }
  bool isSpent() const { return steps <= 0; }

  int64_t steps = 0;
};

/// Puts each item in turn at the lowest offset that is free. Gives up once the
/// size passes `limit` or the budget is spent: the time is quadratic where
/// thousands of live buffers leave gaps between them.
std::optional<Packing> packFirstFit(const Lifetimes &lifetimes,
                                    const Order &order, int64_t limit,
                                    Budget &budget);

/// Fills each valley of the skyline with the most urgent item that lies within
/// it (Burke et al., 2004; Sekiyama et al., 2018). Nested lifetimes stack
/// without gaps, but a gap that it covers is lost.
class SkylinePacker {
public:
  explicit SkylinePacker(const Lifetimes &lifetimes);

  Packing pack(const Order &order, Budget &budget) const;

private:
  const Lifetimes &lifetimes;
  /// Each item's place in a k-d tree over `begin` and `end`.
  std::vector<int> leafOf;
};

/// Backtracking over the skyline. With no end to its budget it would be exact,
/// but a bad early choice costs exponential time, so it is meant to be run
/// often and briefly. Each run looks first where earlier runs failed. It is
/// weak where deep stacks must add up exactly, which is subset sum.
class Backtracker {
public:
  explicit Backtracker(const Lifetimes &lifetimes)
      : lifetimes(lifetimes), failures(lifetimes.loads.size(), 1) {}

  /// Gives up after `patience` dead ends. The capacity is at least the peak.
  std::optional<Packing> pack(const Order &order, int64_t capacity,
                              int64_t patience, Budget &budget);

  /// The steps of a run that meets no dead end. They are quadratic.
  int64_t estimateDescent() const;

  /// No packing is smaller, as runs that tried everything have shown.
  int64_t lowerBound() const { return std::max(lifetimes.peak, refuted + 1); }

private:
  const Lifetimes &lifetimes;
  std::vector<double> failures;
  int64_t refuted = 0;
};

} // namespace memopt::planning::packers

#endif
