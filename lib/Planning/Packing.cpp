#include "memopt/Planning/Packing.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace memopt::planning {
namespace {

using Priority = std::pair<double, int64_t> (*)(const Interval &);

Packing packInOrder(std::span<const Interval> buffers, Priority priority) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) {
    return std::pair(priority(buffers[index]), index);
  });

  Packing packing{std::vector<int64_t>(buffers.size())};
  const auto offsetOf = [&](size_t index) { return packing.offsets[index]; };
  std::vector<size_t> placedByOffset;
  for (const size_t index : order) {
    const Interval &buffer = buffers[index];
    int64_t offset = 0;
    for (const size_t other : placedByOffset) {
      if (offsetOf(other) >= offset + buffer.size)
        break;
      if (buffers[other].lower < buffer.upper &&
          buffer.lower < buffers[other].upper)
        offset = std::max(offset, offsetOf(other) + buffers[other].size);
    }
    packing.offsets[index] = offset;
    packing.size = std::max(packing.size, offset + buffer.size);
    placedByOffset.insert(
        std::ranges::upper_bound(placedByOffset, offset, {}, offsetOf), index);
  }
  return packing;
}

} // namespace

Packing pack(std::span<const Interval> buffers) {
  const std::array<Priority, 4> priorities = {
      [](const Interval &b) {
        return std::pair(-static_cast<double>(b.size), b.lower);
      },
      [](const Interval &b) {
        return std::pair(-static_cast<double>(b.size), -b.upper);
      },
      [](const Interval &b) {
        return std::pair(static_cast<double>(b.lower - b.upper), -b.size);
      },
      [](const Interval &b) {
        return std::pair(static_cast<double>(b.lower - b.upper) *
                             static_cast<double>(b.size),
                         b.lower);
      }};
  Packing best = packInOrder(buffers, priorities[0]);
  for (const Priority priority : std::span(priorities).subspan(1))
    if (Packing packing = packInOrder(buffers, priority);
        packing.size < best.size)
      best = std::move(packing);
  return best;
}

} // namespace memopt::planning
