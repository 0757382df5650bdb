#include "memopt/Planning/Rematerialize.h"

#include <algorithm>
#include <climits>
#include <optional>
#include <ranges>
#include <set>

namespace memopt::planning {
namespace {

/// A move must free this share of the peak, or launches pile up for nothing.
constexpr int64_t kSmallestGain = 2000;
constexpr size_t kMostTriesPerMove = 64;
constexpr size_t kMostStepsPerNode = 8;

/// A schedule with its lifetimes.
struct State {
  State(const Problem &problem, Schedule steps)
      : schedule(std::move(steps)), copies(findCopies(problem, schedule)) {
    const std::vector<int64_t> live = measureLiveBytes(copies, schedule.size());
    const auto highest = std::ranges::max_element(live);
    peak = *highest;
    peakStep = static_cast<int>(highest - live.begin());
    stepsAtPeak = std::ranges::count(live, peak);
  }

  bool isLowerThan(const State &other) const {
    return std::pair(peak, stepsAtPeak) <
           std::pair(other.peak, other.stepsAtPeak);
  }

  Schedule schedule;
  std::vector<Copy> copies;
  int64_t peak = 0;
  int peakStep = 0;
  int64_t stepsAtPeak = 0;
};

/// Runs `nodes` again, just before `step`.
struct Move {
  std::set<int> nodes;
  int step = 0;
  double costPerByte = 0;
  int64_t gain = 0;
};

/// Lists and applies the moves that would lower one state's peak.
class MoveFinder {
public:
  MoveFinder(const Problem &problem, const State &state)
      : problem(problem), state(state), copiesOf(problem.sizes.size()),
        stepOf(problem.nodes.size()) {
    for (const Copy &copy : state.copies)
      if (copy.tensor != kNone)
        copiesOf[copy.tensor].push_back(&copy);
    for (int step = 0; step < std::ssize(state.schedule); ++step)
      stepOf[state.schedule[step]] = step;
  }

  std::optional<State> findLowerState() const {
    std::vector<Move> moves;
    for (const Copy &copy : state.copies)
      if (copy.written < state.peakStep && copy.lastStep() > state.peakStep &&
          nextReadOf(copy) > state.peakStep)
        addMoves(copy, moves);
    std::ranges::stable_sort(moves, {}, [](const Move &move) {
      return std::pair(move.costPerByte, -move.gain);
    });
    moves.resize(std::min(moves.size(), kMostTriesPerMove));
    for (const Move &move : moves)
      if (State next(problem, apply(move)); next.isLowerThan(state))
        return next;
    return std::nullopt;
  }

private:
  int nextReadOf(const Copy &copy) const {
    const auto next = std::ranges::lower_bound(copy.reads, state.peakStep);
    return next == copy.reads.end() ? INT_MAX : *next;
  }

  const Copy &latestBefore(int tensor, int step) const {
    return **std::ranges::find_if(
        copiesOf[tensor] | std::views::reverse,
        [&](const Copy *copy) { return copy->written < step; });
  }

  int producerOf(const Copy &copy) const {
    return state.schedule[copy.written];
  }

  bool canRunBefore(int index, int step) const {
    const Node &node = problem.nodes[index];
    return node.isPure &&
           (node.deadline == kNone || step <= stepOf[node.deadline]);
  }

  /// An operand that is dead at the peak must be either kept or recomputed too,
  /// so there is a move for each depth to which that is followed.
  void addMoves(const Copy &dropped, std::vector<Move> &moves) const {
    Move move{.step = nextReadOf(dropped)};
    std::vector<int> frontier = {producerOf(dropped)};
    for (int depth = 0;; ++depth) {
      std::vector<int> next;
      const size_t before = move.nodes.size();
      for (const int node : frontier) {
        if (!canRunBefore(node, move.step) || !move.nodes.insert(node).second)
          continue;
        for (const int tensor : problem.nodes[node].inputs) {
          const Copy &copy = latestBefore(tensor, move.step);
          if (problem.nodes[producerOf(copy)].isFleeting)
            move.nodes.insert(producerOf(copy));
          else if (copy.lastStep() < state.peakStep)
            next.push_back(producerOf(copy));
        }
      }
      const bool isComplete = move.nodes.size() == before;
      if ((isComplete || depth < 16 || depth % 8 == 0) && rate(move))
        moves.push_back(move);
      if (isComplete || next.empty())
        return;
      frontier = std::move(next);
    }
  }

  /// Estimates a move's effect on the peak, and says if it is worth a try.
  bool rate(Move &move) const {
    double cost = 0;
    move.gain = 0;
    std::set<int> kept;
    for (const int index : move.nodes) {
      const Node &node = problem.nodes[index];
      bool stillRunsEarlier = false;
      for (const int tensor : node.outputs) {
        const Copy &copy = latestBefore(tensor, move.step);
        const int next = nextReadOf(copy);
        if (copy.written < state.peakStep && next >= move.step &&
            next != INT_MAX)
          move.gain += copy.size;
        stillRunsEarlier |= !copy.reads.empty() && copy.reads[0] < move.step;
      }
      cost += stillRunsEarlier ? node.cost : 0;
      for (const int tensor : node.inputs)
        if (const Copy &copy = latestBefore(tensor, move.step);
            copy.lastStep() < state.peakStep &&
            !move.nodes.contains(producerOf(copy)) &&
            kept.insert(tensor).second)
          move.gain -= problem.sizes[tensor];
    }
    if (move.gain <= state.peak / kSmallestGain)
      return false;
    move.costPerByte = cost / static_cast<double>(move.gain);
    return true;
  }

  Schedule apply(const Move &move) const {
    Schedule steps = state.schedule;
    steps.insert(steps.begin() + move.step, move.nodes.begin(),
                 move.nodes.end());
    // Backwards, to drop the steps that nothing reads any more.
    Schedule needed;
    std::vector<bool> isAwaited(problem.sizes.size());
    for (const int index : steps | std::views::reverse) {
      const Node &node = problem.nodes[index];
      bool isNeeded = !node.isPure;
      for (const int tensor : node.outputs) {
        isNeeded = isNeeded || isAwaited[tensor];
        isAwaited[tensor] = false;
      }
      if (!isNeeded)
        continue;
      needed.push_back(index);
      for (const int tensor : node.inputs)
        isAwaited[tensor] = true;
    }
    std::ranges::reverse(needed);
    return needed;
  }

  const Problem &problem;
  const State &state;
  std::vector<std::vector<const Copy *>> copiesOf;
  /// Meaningful for impure nodes, which run once.
  std::vector<int> stepOf;
};

} // namespace

Schedule rematerialize(const Problem &problem,
                       const std::function<int64_t(size_t)> &limitFor) {
  std::vector<std::pair<int64_t, Schedule>> path;
  for (std::optional<State> state = State(problem, inGivenOrder(problem));
       state &&
       state->schedule.size() <= kMostStepsPerNode * problem.nodes.size();
       state = MoveFinder(problem, *state).findLowerState()) {
    const int64_t limit = limitFor(state->schedule.size());
    if (state->peak <= limit && packCopies(state->copies).size <= limit)
      return state->schedule;
    path.emplace_back(state->peak, state->schedule);
  }

  // No packing is below its peak, so only the end of the path can be smallest.
  int64_t smallest = INT64_MAX;
  Schedule best;
  for (const auto &[peak, schedule] : path | std::views::reverse) {
    if (peak > smallest)
      break;
    if (const int64_t size = packCopies(findCopies(problem, schedule)).size;
        size <= smallest) {
      smallest = size;
      best = schedule;
    }
  }
  return best;
}

} // namespace memopt::planning
