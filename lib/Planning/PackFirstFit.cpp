#include "Packers.h"

#include <bit>

namespace memopt::planning::packers {
namespace {

struct Range {
  int64_t bottom = 0;
  int64_t top = 0;
};

/// Sorted, and merged where they touch, so that a full stack is one range.
using Ranges = std::vector<Range>;

/// Returns false if the range was all there already.
bool addRange(Ranges &ranges, Range added) {
  const auto first =
      std::ranges::lower_bound(ranges, added.bottom, {}, &Range::top);
  if (first == ranges.end() || first->bottom > added.top) {
    ranges.insert(first, added);
    return true;
  }
  if (first->bottom <= added.bottom && added.top <= first->top)
    return false;
  auto last = first + 1;
  while (last != ranges.end() && last->bottom <= added.top)
    ++last;
  *first = {std::min(first->bottom, added.bottom),
            std::max((last - 1)->top, added.top)};
  ranges.erase(first + 1, last);
  return true;
}

/// The bytes in use, as a segment tree over the sections. Two lifetimes meet
/// if one holds the beginning of the other.
class Occupancy {
public:
  Occupancy(int sections, Budget &budget)
      : leaves(static_cast<int>(std::bit_ceil<unsigned>(sections))),
        covering(leaves * size_t{2}), beginning(leaves * size_t{2}),
        budget(budget) {}

  int64_t findGap(const Item &item) {
    cursors.clear();
    for (int node = leaves + item.begin; node > 0; node /= 2)
      watch(covering[node]);
    forEachNode(item.begin + 1, item.end,
                [&](int node) { watch(beginning[node]); });

    int64_t offset = 0;
    int64_t visits = 0;
    for (int64_t before = -1; before != offset;) {
      before = offset;
      for (auto &[next, end] : cursors)
        for (; next != end && next->bottom < offset + item.size; ++next) {
          offset = std::max(offset, next->top);
          ++visits;
        }
      visits += std::ssize(cursors);
    }
    budget.spend(3 * visits);
    return offset;
  }

  void occupy(const Item &item, int64_t offset) {
    const Range range{offset, offset + item.size};
    forEachNode(item.begin, item.end,
                [&](int node) { add(covering[node], range); });
    int node = leaves + item.begin;
    while (node > 0 && add(beginning[node], range))
      node /= 2;
  }

private:
  template <typename Visit>
  void forEachNode(int begin, int end, Visit visit) const {
    for (begin += leaves, end += leaves; begin < end; begin /= 2, end /= 2) {
      if (begin % 2 == 1)
        visit(begin++);
      if (end % 2 == 1)
        visit(--end);
    }
  }

  void watch(const Ranges &ranges) {
    if (!ranges.empty())
      cursors.emplace_back(ranges.begin(), ranges.end());
  }

  bool add(Ranges &ranges, Range range) {
    budget.spend(80 + std::ssize(ranges) / 8);
    return addRange(ranges, range);
  }

  int leaves;
  /// Of the items that span a node but not its parent.
  std::vector<Ranges> covering;
  /// Of the items that begin within a node.
  std::vector<Ranges> beginning;
  std::vector<std::pair<Ranges::const_iterator, Ranges::const_iterator>>
      cursors;
  Budget &budget;
};

} // namespace

std::optional<Packing> packFirstFit(const Lifetimes &lifetimes,
                                    const Order &order, int64_t limit,
                                    Budget &budget) {
  Packing packing{std::vector<int64_t>(order.size())};
  Occupancy occupancy(lifetimes.countSections(), budget);
  for (const int index : order) {
    const Item &item = lifetimes.items[index];
    const int64_t offset = occupancy.findGap(item);
    packing.offsets[index] = offset;
    packing.size = std::max(packing.size, offset + item.size);
    if (packing.size > limit || budget.isSpent())
      return std::nullopt;
    occupancy.occupy(item, offset);
  }
  return packing;
}

} // namespace memopt::planning::packers
