#include "Packers.h"

namespace memopt::planning::packers {

Lifetimes::Lifetimes(std::span<const Interval> buffers) {
  std::vector<std::pair<int64_t, int>> starts;
  for (int index = 0; index < std::ssize(buffers); ++index)
    if (const Interval &buffer = buffers[index];
        buffer.size > 0 && buffer.lower < buffer.upper)
      starts.emplace_back(buffer.lower, index);
  std::ranges::stable_sort(starts);

  std::vector<std::pair<int64_t, int>> ends;
  for (const auto &[lower, index] : starts) {
    ends.emplace_back(buffers[index].upper, countItems());
    items.push_back({.size = buffers[index].size, .buffer = index});
  }
  std::ranges::stable_sort(ends);

  // A section is a run of starts and the run of ends that follows it.
  int started = 0;
  int64_t load = 0;
  for (const auto &[upper, index] : ends) {
    const int first = started;
    for (; started < countItems() && starts[started].first < upper; ++started) {
      items[started].begin = countSections();
      load += items[started].size;
    }
    if (started > first) {
      firstItems.push_back(first);
      loads.push_back(load);
      peak = std::max(peak, load);
    }
    items[index].end = countSections();
    load -= items[index].size;
  }
  firstItems.push_back(countItems());
}

} // namespace memopt::planning::packers
