#ifndef MEMOPT_PLANNING_SCHEDULE_H
#define MEMOPT_PLANNING_SCHEDULE_H

#include "memopt/Planning/Packing.h"

#include <utility>

namespace memopt::planning {

constexpr int kNone = -1;

struct Node {
  /// Tensors, by their index in the problem.
  std::vector<int> inputs;
  std::vector<int> outputs;
  /// Pairs of an input and an output that may take its place.
  std::vector<std::pair<int, int>> overwrites;
  int64_t workspace = 0;
  double cost = 0;
  /// Whether the node may run again, and need not run if nothing reads it.
  bool isPure = true;
  /// An impure node that changes what this one reads, and so must come later.
  int deadline = kNone;
  /// Whether an output that nothing reads can go unwritten.
  bool skipsUnreadOutputs = false;
  /// Whether the node runs again whenever a reader of its output does.
  bool isFleeting = false;
};

struct Problem {
  /// In a valid order. Each tensor is the output of one.
  std::vector<Node> nodes;
  std::vector<int64_t> sizes;
};

/// The node that runs at each step. A node reads the latest copy of a tensor.
using Schedule = std::vector<int>;

Schedule inGivenOrder(const Problem &problem);

/// What one step wrote: a tensor, or its workspace.
struct Copy {
  int tensor = kNone;
  int written = 0;
  std::vector<int> reads;
  /// 0 for an output that is skipped.
  int64_t size = 0;
  /// The copy that dies at this one's birth and gives it its place.
  int overwrites = kNone;

  int lastStep() const { return reads.empty() ? written : reads.back(); }
};

/// In the order of writing; a step's outputs come before its workspace.
std::vector<Copy> findCopies(const Problem &problem, const Schedule &schedule);

/// The bytes that are live at each step.
std::vector<int64_t> measureLiveBytes(std::span<const Copy> copies,
                                      size_t steps);

/// An offset for each copy.
Packing packCopies(std::span<const Copy> copies);

} // namespace memopt::planning

#endif
