#include "memopt/Planning/Anneal.h"

#include "Evictions.h"

#include "base/Random.h"

#include <algorithm>
#include <cmath>

namespace memopt::planning {
namespace {

/// The weight of the mean of live bytes, beside the excess of their peak.
constexpr double kMeanWeight = 0.02;
/// The last temperature, as a share of the first.
constexpr double kCooling = 0.003;

class Annealer {
public:
  Annealer(const Problem &problem, const Schedule &start, const Limits &limits)
      : problem(problem), limits(limits), timeline(problem, start),
        evictor(problem, timeline, limits.hostBytes),
        unitSeconds(std::max(timeline.seconds(), 1e-12)),
        unitBytes(static_cast<double>(std::max<int64_t>(limits.bytes, 1))),
        best(start), bestScore(score()) {}

  Schedule run(int64_t moves, double heat) {
    constexpr int kStages = 256;
    // A step's share of the whole is what one move can change.
    const double hottest = heat / timeline.steps();
    for (int stage = 0; stage < kStages; ++stage) {
      timeline.respace();
      runStage(moves / kStages,
               hottest *
                   std::pow(kCooling, static_cast<double>(stage) / kStages));
      if (timeline.peak() > limits.bytes)
        pressure = std::min(pressure * 1.1, 30.0);
      else
        pressure = std::max(pressure / 1.1, 0.02);
    }
    return best;
  }

private:
  using Score = std::pair<int64_t, double>;

  Score score() const {
    return {std::max(timeline.peak(), limits.bytes), timeline.seconds()};
  }

  /// The mean of live bytes leads across the plateaus that the peak alone has.
  double energy() const {
    const auto excess = static_cast<double>(
        std::max<int64_t>(timeline.peak() - limits.bytes, 0));
    return timeline.seconds() / unitSeconds +
           pressure * (excess + kMeanWeight * timeline.meanLive()) / unitBytes;
  }

  int draw(size_t count) {
    return static_cast<int>((mixBits(++draws) >> 32U) * count >> 32U);
  }

  void runStage(int64_t moves, double temperature) {
    double current = energy();
    int64_t nextCopy = 0;
    for (int64_t move = 0; move < moves; ++move) {
      if (!propose()) {
        timeline.undo();
        continue;
      }
      timeline.sweep();
      const double next = energy();
      constexpr int kLevels = 1 << 24;
      if (timeline.hostBytes() > limits.hostBytes ||
          (next > current &&
           next - current >
               -temperature * std::log((draw(kLevels) + 0.5) / kLevels))) {
        timeline.undo();
        continue;
      }
      current = next;
      timeline.keep();
      // Copying a schedule costs as much as many moves.
      if (move >= nextCopy &&
          score() < Score(bestScore.first, bestScore.second * (1 - 1e-9))) {
        record();
        nextCopy = move + timeline.steps() / 16;
      }
    }
    if (score() < bestScore)
      record();
  }

  void record() {
    best = timeline.schedule();
    bestScore = score();
  }

  /// Any step but the first and the last; kNone if the draw finds none.
  int drawStep() {
    for (int tries = 0; tries < 16; ++tries)
      if (const int slot = 1 + draw(timeline.slots() - 2);
          timeline.nodeAt(slot) != kNone)
        return slot;
    return kNone;
  }

  bool propose() {
    const int kind = draw(100);
    const int slot = drawStep();
    if (slot == kNone)
      return false;
    // In percent. Most moves only reorder, which costs no time.
    if (kind < 3)
      return evict(slot);
    if (kind < 18)
      return repeatOperand(slot);
    return kind < 28 ? remove() : shift(slot);
  }

  /// Moves a step to a slot between its operands and its readers.
  bool shift(int slot) {
    const int index = timeline.nodeAt(slot);
    const Node &node = problem.nodes[index];
    int first = 1;
    int end = timeline.slots() - 1;
    // Mostly it stays with the copies that it reads now.
    const bool keepsCopies = draw(4) > 0;
    for (const int tensor : node.inputs) {
      const std::span uses = timeline.usesOf(tensor);
      int write = keepsCopies ? timeline.findUse(tensor, slot) : 0;
      while (!uses[write].writes)
        --write;
      first = std::max(first, uses[write].slot + 1);
    }
    for (const int tensor : node.outputs) {
      const std::span uses = timeline.usesOf(tensor);
      if (const size_t next = timeline.findUse(tensor, slot + 1);
          next < uses.size() && !uses[next].writes)
        end = std::min(end, uses[next].slot);
    }
    const int to = drawSlot(first, end, slot);
    if (!timeline.canInsert(index, to))
      return false;
    timeline.insert(index, to);
    if (!timeline.canErase(slot))
      return false;
    timeline.erase(slot);
    return true;
  }

  /// Anywhere in a range, or near one of its ends or near `middle`.
  int drawSlot(int first, int end, int middle) {
    constexpr int kNear = 12;
    const int kind = draw(8);
    const int anchor = kind == 0   ? first + kNear / 2
                       : kind == 1 ? end - kNear / 2
                                   : middle;
    if (kind < 4) {
      first = std::max(first, anchor - kNear);
      end = std::min(end, anchor + kNear);
    }
    return first + draw(end - first);
  }

  /// Computes one of a step's operands again, after its last earlier use.
  bool repeatOperand(int slot) {
    const std::vector<int> &inputs =
        problem.nodes[timeline.nodeAt(slot)].inputs;
    if (inputs.empty())
      return false;
    const int tensor = inputs[draw(inputs.size())];
    const int index = evictor.producerOf(tensor);
    const Node &node = problem.nodes[index];
    const int first =
        timeline.usesOf(tensor)[timeline.findUse(tensor, slot) - 1].slot + 1;
    if (!node.isPure || node.isCopy() || first == slot || readsFleeting(node))
      return false;
    const int to = drawSlot(first, slot, slot);
    if (!timeline.canInsert(index, to))
      return false;
    timeline.insert(index, to);
    return true;
  }

  bool readsFleeting(const Node &node) const {
    return std::ranges::any_of(node.inputs, [&](int tensor) {
      return problem.nodes[evictor.producerOf(tensor)].isFleeting;
    });
  }

  /// Keeps a tensor in place of bringing it back.
  bool remove() {
    for (int tries = 0; tries < 8; ++tries) {
      const int slot = drawStep();
      if (slot == kNone)
        continue;
      const Node &node = problem.nodes[timeline.nodeAt(slot)];
      if (node.isPure && !node.isFleeting && timeline.canErase(slot)) {
        timeline.erase(slot);
        return true;
      }
    }
    return false;
  }

  /// Frees an operand of a step at the peak, if it waits there.
  bool evict(int slot) {
    constexpr int kDeepest = 6;
    const std::vector<int> &inputs =
        problem.nodes[timeline.nodeAt(slot)].inputs;
    if (inputs.empty())
      return false;
    const int tensor = inputs[draw(inputs.size())];
    const int at = timeline.peakSlot();
    evictions.clear();
    evictor.list(tensor, at, kDeepest, evictions);
    return !evictions.empty() &&
           evictor.apply(evictions[draw(evictions.size())], at);
  }

  const Problem &problem;
  Limits limits;
  Timeline timeline;
  Evictor evictor;
  double unitSeconds;
  double unitBytes;
  /// The weight of memory against time, which adapts to stay near the limit.
  double pressure = 1;
  uint64_t draws = 0;
  std::vector<Eviction> evictions;
  Schedule best;
  Score bestScore;
};

} // namespace

Schedule anneal(const Problem &problem, const Schedule &start,
                const Limits &limits, int64_t moves, double heat) {
  return Annealer(problem, start, limits).run(moves, heat);
}

} // namespace memopt::planning
