#include "Descent.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <tuple>

namespace memopt::planning {

/// A move must free this share of the peak, or launches pile up for nothing.
constexpr int64_t kSmallestGain = 4000;
/// A round lowers the peak by this share.
constexpr int64_t kRoundGain = 32;
constexpr int kMostStepsPerNode = 8;
constexpr int kMostFailures = 64;

Descent::Descent(const Problem &problem, int64_t hostLimit)
    : problem(problem), timeline(problem, inGivenOrder(problem)),
      evictor(problem, timeline, hostLimit),
      mostSteps(kMostStepsPerNode * timeline.steps()) {}

void Descent::startRound() {
  timeline.respace();
  roundEnd = timeline.peak() - timeline.peak() / kRoundGain;
  const auto leaves = std::bit_ceil<unsigned>(timeline.slots());
  waiting.assign(leaves, {});
  for (int tensor = 0; tensor < std::ssize(problem.sizes); ++tensor) {
    const std::span uses = timeline.usesOf(tensor);

    for (size_t next = 1; next < uses.size(); ++next) {
      const unsigned from = uses[next - 1].slot;
      const unsigned to = uses[next].slot;
      if (!uses[next].writes)
        waiting[(leaves + from) >> std::bit_width(from ^ to)].push_back(tensor);
    }
  }
}

void Descent::listCandidates(int slot, double highestPrice) {
  std::vector<int> tensors;
  for (size_t range = (waiting.size() + slot) / 2; range > 0; range /= 2)
    tensors.insert(tensors.end(), waiting[range].begin(), waiting[range].end());
  std::ranges::sort(tensors);
  tensors.erase(std::ranges::unique(tensors).begin(), tensors.end());
  candidates.clear();
  listedSlot = slot;
  for (const int tensor : tensors)
    evictor.list(tensor, slot, INT_MAX, candidates, highestPrice);
  // In a deep model, every tensor is a small share of the peak.
  int64_t largest = 0;
  for (const Eviction &eviction : candidates)
    largest = std::max(largest, eviction.gain);
  const int64_t smallest =
      std::min(timeline.peak() / kSmallestGain, largest / 16);
  std::erase_if(candidates, [&](const Eviction &eviction) {
    return eviction.gain <= smallest || eviction.price() > highestPrice;
  });
  std::ranges::sort(candidates, std::greater(), [](const Eviction &eviction) {
    return std::tuple(eviction.price(), -eviction.gain, eviction.tensor,
                      eviction.depth);
  });
}

bool Descent::tryEviction(const Eviction &eviction) {
  const int slot = timeline.peakSlot();
  std::vector<Eviction> current;
  evictor.list(eviction.tensor, slot, eviction.depth, current);
  if (current.empty() || current.back().depth != eviction.depth ||
      current.back().price() > 1.05 * eviction.price())
    return false;
  const int64_t peak = timeline.liveAt(slot);
  const int node = timeline.nodeAt(slot);
  const std::optional<int64_t> highest = evictor.apply(eviction, slot);
  // Making room for a spill may have moved the step at the peak.
  const std::span runs = timeline.runsOf(node);
  const auto moved = std::ranges::lower_bound(runs, slot);
  if (highest && *highest < peak &&
      timeline.liveAt(timeline.peakSlot()) <= peak &&
      (moved == runs.end() || timeline.liveAt(*moved) < peak)) {
    timeline.keep();
    lastPrice = eviction.price();
    return true;
  }
  timeline.undo();
  return false;
}

bool Descent::tryCandidates() {
  for (int failures = 0; !candidates.empty() && failures < kMostFailures;
       ++failures) {
    const Eviction eviction = candidates.back();
    candidates.pop_back();
    if (tryEviction(eviction))
      return true;
  }
  return false;
}

/// Deep evictions are dear and slow to list, so the price that is looked at
/// rises only when nothing cheaper works.
bool Descent::tryPeak() {
  const double typical =
      timeline.seconds() / static_cast<double>(timeline.peak() + 1);
  const double start = std::max(2 * lastPrice, typical / 64);
  for (const double factor : {1.0, 4.0, 16.0, 256.0, HUGE_VAL}) {
    listCandidates(timeline.peakSlot(), start > 0 ? factor * start : HUGE_VAL);
    if (tryCandidates())
      return true;
  }
  return false;
}

bool Descent::advance() {
  if (timeline.steps() >= mostSteps)
    return false;
  const bool isInRound = roundEnd > 0 && timeline.peak() > roundEnd;
  if (isInRound &&
      ((timeline.peakSlot() == listedSlot && tryCandidates()) || tryPeak()))
    return true;
  startRound();
  return tryPeak();
}

} // namespace memopt::planning
