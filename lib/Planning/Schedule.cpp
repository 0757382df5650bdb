#include "memopt/Planning/Schedule.h"

#include <algorithm>
#include <numeric>

namespace memopt::planning {

Schedule inGivenOrder(const Problem &problem) {
  Schedule schedule;
  for (int node = 0; node < std::ssize(problem.nodes); ++node)
    if (!problem.nodes[node].isOptional)
      schedule.push_back(node);
  return schedule;
}

std::vector<Copy> findCopies(const Problem &problem, const Schedule &schedule) {
  std::vector<Copy> copies;
  std::vector<int> latest(problem.sizes.size(), kNone);
  std::vector<std::pair<int, int>> offers;
  for (int step = 0; step < std::ssize(schedule); ++step) {
    const Node &node = problem.nodes[schedule[step]];
    for (const int tensor : node.inputs)
      copies[latest[tensor]].lastStep = step;
    for (const int tensor : node.outputs) {
      latest[tensor] = static_cast<int>(copies.size());
      copies.push_back({tensor, step, step, problem.sizes[tensor]});
    }
    for (const auto &[input, output] : node.overwrites)
      offers.emplace_back(latest[input], latest[output]);
    if (node.workspace > 0)
      copies.push_back({kNone, step, step, node.workspace});
  }

  for (Copy &copy : copies) {
    copy.isSkipped = copy.tensor != kNone && copy.lastStep == copy.written &&
                     problem.nodes[schedule[copy.written]].skipsUnreadOutputs;
    copy.size = copy.isSkipped ? 0 : copy.size;
  }

  std::vector<bool> taken(copies.size());
  for (const auto &[input, output] : offers) {
    Copy &result = copies[output];
    if (taken[input] || result.overwrites != kNone ||
        result.size != copies[input].size ||
        copies[input].lastStep != result.written)
      continue;
    result.overwrites = input;
    taken[input] = true;
  }
  return copies;
}

std::vector<int64_t> measureLiveBytes(std::span<const Copy> copies,
                                      size_t steps) {
  std::vector<int64_t> changes(steps + 1);
  for (const Copy &copy : copies) {
    changes[copy.written + (copy.overwrites == kNone ? 0 : 1)] += copy.size;
    changes[copy.lastStep + 1] -= copy.size;
  }
  changes.pop_back();
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

int64_t measurePeak(const Problem &problem, const Schedule &schedule) {
  return std::ranges::max(
             measureLiveBytes(findCopies(problem, schedule), schedule.size())) +
         sumOf(&Node::overhead, problem, schedule);
}

Packing packCopies(std::span<const Copy> copies, Care care) {
  constexpr int64_t kEffortPerBuffer = 100;
  std::vector<Interval> intervals;
  std::vector<int> intervalOf;
  for (const Copy &copy : copies) {
    if (copy.size == 0) {
      intervalOf.push_back(kNone);
    } else if (copy.overwrites == kNone) {
      intervalOf.push_back(static_cast<int>(intervals.size()));
      intervals.push_back({copy.written, copy.lastStep + 1, copy.size});
    } else {
      intervalOf.push_back(intervalOf[copy.overwrites]);
      intervals[intervalOf.back()].upper = copy.lastStep + 1;
    }
  }
  const Packing packed =
      care == Care::Quick
          ? pack(intervals)
          : packWithin(intervals, measureLoad(intervals),
                       kEffortPerBuffer * std::ssize(intervals));
  Packing result{{}, packed.size};
  for (const int interval : intervalOf)
    result.offsets.push_back(interval == kNone ? 0 : packed.offsets[interval]);
  return result;
}

} // namespace memopt::planning
