#ifndef MEMOPT_PLANNING_DESCENT_H
#define MEMOPT_PLANNING_DESCENT_H

#include "Evictions.h"

namespace memopt::planning {

/// Lowers a schedule's peak greedily: at the peak, it evicts what frees the
/// most bytes for the least time. Its path does not depend on any limit, so the
/// size at its end is a limit that can be met. It never undoes a move, and so
/// misses trades that only pay off together.
class Descent {
public:
  Descent(const Problem &problem, int64_t hostLimit);

  /// Makes one move, and says whether there was any.
  bool advance();

  const Timeline &state() const { return timeline; }

private:
  void startRound();
  void listCandidates(int slot, double highestPrice);
  bool tryPeak();
  bool tryCandidates();
  bool tryEviction(const Eviction &eviction);

  const Problem &problem;
  Timeline timeline;
  Evictor evictor;
  int mostSteps;

  /// A round lists the evictions at one peak, and applies them while their
  /// prices hold. That keeps the whole descent near linear in time.
  int64_t roundEnd = 0;
  int listedSlot = kNone;
  double lastPrice = 0;
  /// The cheapest last.
  std::vector<Eviction> candidates;
  /// Tensors by the smallest aligned range of slots that holds one of their
  /// waits; the ranges are numbered as in a binary heap.
  std::vector<std::vector<int>> waiting;
};

} // namespace memopt::planning

#endif
