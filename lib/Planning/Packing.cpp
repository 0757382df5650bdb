#include "memopt/Planning/Packing.h"

#include "Packers.h"
#include "base/Random.h"

#include <array>
#include <bit>
#include <numeric>

namespace memopt::planning {
namespace {

using namespace packers;

constexpr int64_t kStepsPerEffort = 1000;
/// What pack() may spend. The floor lets a problem of a thousand buffers have
/// every pass.
constexpr int64_t kLeastQuickSteps = 8'000'000;
constexpr int64_t kQuickStepsPerItem = 1200;
/// Beyond this, backtracking gains little and its undo log grows large.
constexpr int64_t kLongestDescent = 150'000'000;
/// The dead ends that the shortest run of backtracking may meet.
constexpr int64_t kPatience = 100;
/// The passes without gain after which promotion starts from another rule.
constexpr int kStalePasses = 30;

/// What makes an item urgent.
enum class Rule : uint8_t { Length, Area, Size, LateEnd, SizeThenEnd };
/// The rules whose urgency it makes sense to scale.
constexpr std::array kScalableRules = {Rule::Length, Rule::Area, Rule::Size};

/// Greater is more urgent. The second number breaks ties.
using Urgency = std::pair<double, double>;

Urgency measureUrgency(const Interval &buffer, Rule rule) {
  const auto size = static_cast<double>(buffer.size);
  const auto upper = static_cast<double>(buffer.upper);
  const auto length = static_cast<double>(static_cast<uint64_t>(buffer.upper) -
                                          static_cast<uint64_t>(buffer.lower));
  switch (rule) {
  case Rule::Length:
    return {length, size};
  case Rule::Area:
    return {length * size, 0};
  case Rule::Size:
    return {size, 0};
  case Rule::LateEnd:
    return {upper, 0};
  case Rule::SizeThenEnd:
    return {size, upper};
  }
  return {};
}

/// Keeps the smallest packing that the packers find.
class Solver {
public:
  explicit Solver(std::span<const Interval> buffers)
      : buffers(buffers), lifetimes(buffers), skyline(lifetimes) {}

  void packGreedily() {
    if (lifetimes.items.empty())
      return;
    best.size = INT64_MAX;
    budget = {std::max(kLeastQuickSteps,
                       kQuickStepsPerItem * lifetimes.countItems())};
    for (const Rule rule :
         {Rule::Length, Rule::Area, Rule::Size, Rule::LateEnd}) {
      const Packing packing = skyline.pack(sortItems(weigh(rule)), budget);
      if (rule != Rule::LateEnd && packing.size < best.size)
        promotion = {weigh(rule), packing, packing.size};
      keepIfSmaller(packing);
      if (isDone(lifetimes.peak))
        return;
    }
    // First fit is slower and seldom wins, but it can fill a covered gap.
    for (const Rule rule :
         {Rule::Size, Rule::SizeThenEnd, Rule::Area, Rule::Length}) {
      keepIfSmaller(packFirstFit(lifetimes, sortItems(weigh(rule)),
                                 best.size - 1, budget));
      if (isDone(lifetimes.peak))
        return;
    }
  }

  /// Neither search is better everywhere, so they take turns at equal cost.
  void search(int64_t capacity, int64_t effort) {
    budget = {std::clamp<int64_t>(effort, 0, INT64_MAX / kStepsPerEffort) *
              kStepsPerEffort};
    Backtracker backtracker(lifetimes);
    const int64_t descent = backtracker.estimateDescent();
    int64_t lead = 0;
    for (int64_t runs = 0;;) {
      const int64_t goal = std::max(capacity, backtracker.lowerBound());
      if (isDone(goal))
        return;
      const int64_t before = budget.steps;
      if (lead >= descent / 2 &&
          descent <= std::min(budget.steps, kLongestDescent)) {
        backtrack(backtracker, goal, runs++);
        lead -= before - budget.steps;
      } else {
        promote(goal);
        lead += before - budget.steps;
      }
    }
  }

  Packing result() const {
    Packing packing{std::vector<int64_t>(buffers.size()), best.size};
    for (int index = 0; index < lifetimes.countItems(); ++index)
      packing.offsets[lifetimes.items[index].buffer] = best.offsets[index];
    return packing;
  }

private:
  struct Promotion {
    std::vector<Urgency> urgencies;
    Packing latest;
    int64_t smallest = INT64_MAX;
    int stalePasses = 0;
  };

  /// One pass of squeaky wheel optimization (Joslin and Clements, 1999): the
  /// items that ended too high become more urgent.
  void promote(int64_t goal) {
    if (promotion.stalePasses == kStalePasses) {
      promotion = {weigh(drawRule())};
    } else {
      const int64_t line = goal + (promotion.smallest - goal) / 2;
      for (int index = 0; index < lifetimes.countItems(); ++index)
        if (promotion.latest.offsets[index] + lifetimes.items[index].size >
            line)
          promotion.urgencies[index].first *= 1 + 4 * drawFraction();
    }
    promotion.latest = skyline.pack(sortItems(promotion.urgencies), budget);
    ++promotion.stalePasses;
    if (promotion.latest.size < promotion.smallest) {
      promotion.smallest = promotion.latest.size;
      promotion.stalePasses = 0;
    }
    keepIfSmaller(promotion.latest);
  }

  /// One run in a shaken order. Every other run aims above the goal, so that a
  /// goal out of reach still leaves a gain.
  void backtrack(Backtracker &backtracker, int64_t goal, int64_t run) {
    std::vector<Urgency> urgencies = weigh(drawRule());
    for (Urgency &urgency : urgencies)
      urgency.first *= 1 + drawFraction() / 2;
    if (drawFraction() < 0.5)
      preferCrowded(urgencies);
    if (run % 2 == 1)
      goal += (best.size - 1 - goal) / 8 * (1 + draw(7));
    // The lengths 1, 2, 1, 4, 1, 2, 1, 8... give each scale equal time.
    const int64_t round = run / 2 + 1;
    keepIfSmaller(backtracker.pack(sortItems(urgencies), goal,
                                   kPatience * (round & -round), budget));
  }

  /// Puts first the items that live where the load is highest.
  void preferCrowded(std::span<Urgency> urgencies) {
    for (int index = 0; index < lifetimes.countItems(); ++index) {
      const Item &item = lifetimes.items[index];
      const int64_t load =
          *std::max_element(lifetimes.loads.begin() + item.begin,
                            lifetimes.loads.begin() + item.end);
      urgencies[index] = {static_cast<double>(load), urgencies[index].first};
      budget.spend(item.end - item.begin);
    }
  }

  std::vector<Urgency> weigh(Rule rule) const {
    std::vector<Urgency> urgencies;
    urgencies.reserve(lifetimes.items.size());
    for (const Item &item : lifetimes.items)
      urgencies.push_back(measureUrgency(buffers[item.buffer], rule));
    return urgencies;
  }

  /// Ties go to the item that starts first.
  Order sortItems(std::span<const Urgency> urgencies) {
    Order order(urgencies.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int index) { return urgencies[index]; });
    budget.spend(200 + std::ssize(order) * 6 *
                           static_cast<int64_t>(std::bit_width(order.size())));
    return order;
  }

  void keepIfSmaller(const std::optional<Packing> &packing) {
    if (packing && packing->size < best.size)
      best = *packing;
  }

  bool isDone(int64_t goal) const {
    return best.size <= goal || budget.isSpent();
  }

  int64_t draw(int64_t limit) {
    return static_cast<int64_t>(mixBits(draws++) % limit);
  }
  double drawFraction() { return static_cast<double>(draw(1024)) / 1024; }
  Rule drawRule() { return kScalableRules[draw(kScalableRules.size())]; }

  std::span<const Interval> buffers;
  Lifetimes lifetimes;
  SkylinePacker skyline;
  Packing best;
  Promotion promotion;
  Budget budget;
  uint64_t draws = 0;
};

} // namespace

int64_t measureLoad(std::span<const Interval> buffers) {
  return Lifetimes(buffers).peak;
}

Packing pack(std::span<const Interval> buffers) {
  Solver solver(buffers);
  solver.packGreedily();
  return solver.result();
}

Packing packWithin(std::span<const Interval> buffers, int64_t capacity,
                   int64_t effort) {
  Solver solver(buffers);
  solver.packGreedily();
  solver.search(capacity, effort);
  return solver.result();
}

} // namespace memopt::planning
