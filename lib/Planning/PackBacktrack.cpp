// The pruning follows MiniMalloc (Moffitt, ASPLOS 2023): each item rests on
// another, no gap is left that an item could drop into, and each section keeps
// room for what is still to come. The choice of section is dom/wdeg (Boussemart
// et al., 2004), and backjumping does the work of splitting the problem.

#include "Packers.h"

#include <numeric>

namespace memopt::planning::packers {
namespace {

constexpr int kNoItem = -1;
constexpr int64_t kUnbounded = INT64_MAX;
/// The share of its failures that a section keeps from one run to the next.
constexpr double kMemory = 0.7;

/// The sections begin <= s < end.
struct Span {
  bool meets(Span other) const {
    return begin < other.end && other.begin < end;
  }
  bool holds(Span other) const {
    return begin <= other.begin && other.end <= end;
  }
  void include(Span other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
  }
  bool operator==(const Span &) const = default;

  int begin = 0;
  int end = 0;
};

/// Level sections that no waiting item can leave without going up.
struct Valley {
  Span span;
  /// The span and the sections that bound it.
  Span banks;
  /// The height of the lower bank.
  int64_t rim = kUnbounded;
};

/// Either an item put on the floor of a valley, and after that has failed, kept
/// off it; or a valley given up.
struct Move {
  int item = kNoItem;
  Valley valley;
  size_t trailSize = 0;
  /// The sections that ruled out the first branch, once it has failed.
  std::optional<Span> conflict;
};

class Search {
public:
  Search(const Lifetimes &lifetimes, const Order &order, int64_t capacity,
         std::span<double> failures, Budget &budget)
      : lifetimes(lifetimes), items(lifetimes.items), capacity(capacity),
        failures(failures), budget(budget), ranks(items.size()),
        offsets(items.size()), lowest(items.size()),
        heights(lifetimes.loads.size()), loads(lifetimes.loads),
        crossings(loads.size() + 1), supports(loads.size()),
        choices(loads.size() + 1) {
    for (int rank = 0; rank < std::ssize(order); ++rank)
      ranks[order[rank]] = rank;
    for (const Item &item : items) {
      smallest = std::min(smallest, item.size);
      ++crossings[item.begin + 1];
      --crossings[item.end];
    }
    std::partial_sum(crossings.begin(), crossings.end(), crossings.begin());
    std::copy_n(lifetimes.firstItems.begin(), supports.size(),
                supports.begin());
    budget.spend(100 * std::ssize(items));
  }

  std::optional<Packing> run(int64_t patience) {
    while (!budget.isSpent()) {
      const std::optional<Move> move = chooseMove();
      if (!move)
        return finish();
      moves.push_back(*move);
      std::optional<Span> conflict =
          move->item == kNoItem ? giveUp(move->valley) : place(move->item);
      while (conflict) {
        exhausted = !backjump(*conflict);
        if (exhausted || --patience < 0 || budget.isSpent())
          return std::nullopt;
        conflict = exclude(moves.back().item);
      }
    }
    return std::nullopt;
  }

  bool isExhausted() const { return exhausted; }

private:
  Span spanOf(int index) const {
    return {items[index].begin, items[index].end};
  }
  bool isWaiting(int index) const { return lowest[index] != kUnbounded; }

  void assign(int64_t &variable, int64_t value) {
    trail.emplace_back(&variable, variable);
    variable = value;
  }

  Packing finish() const { return {offsets, std::ranges::max(heights)}; }

  /// Undoes moves up to the last one that touched the conflict and has a second
  /// branch. Returns false if there is none.
  bool backjump(Span conflict) {
    for (; !moves.empty(); moves.pop_back()) {
      Move &move = moves.back();
      for (; trail.size() > move.trailSize; trail.pop_back())
        *trail.back().first = trail.back().second;
      const Span touched =
          move.item == kNoItem ? move.valley.span : spanOf(move.item);
      if (!conflict.meets(touched))
        continue;
      conflict.include(move.item == kNoItem ? move.valley.banks : touched);
      if (move.conflict) {
        conflict.include(*move.conflict);
      } else if (move.item != kNoItem) {
        move.conflict = conflict;
        return true;
      }
    }
    return false;
  }

  std::optional<Valley> findValley(Span level) const {
    Valley valley{level, level};
    if (crossings[level.begin] > 0)
      valley.rim = heights[--valley.banks.begin];
    if (crossings[level.end] > 0)
      valley.rim = std::min(valley.rim, heights[valley.banks.end++]);
    if (loads[level.begin] == 0 || valley.rim < heights[level.begin])
      return std::nullopt;
    return valley;
  }

  /// Visits the items that may go on the floor of a valley.
  template <typename Visit>
  void forEachCandidate(Span valley, Visit visit) {
    const int first = lifetimes.firstItems[valley.begin];
    const int last = lifetimes.firstItems[valley.end];
    budget.spend(2 * int64_t{last - first});
    for (int index = first; index < last; ++index)
      if (lowest[index] == heights[valley.begin] &&
          items[index].end <= valley.end)
        visit(index);
  }

  /// About how many ways there are to go on in a section. Each percent of
  /// capacity to spare counts as one more.
  double measureFreedom(int section, int candidates) const {
    const int64_t slack = capacity - heights[section] - loads[section];
    return candidates + (slack >= smallest ? 2 : 0) +
           100 * static_cast<double>(slack) / static_cast<double>(capacity);
  }

  /// Returns nothing once all items are placed.
  std::optional<Move> chooseMove() {
    const int sections = lifetimes.countSections();
    budget.spend(100 + 3 * int64_t{sections});
    std::optional<Valley> best;
    int bestSection = 0;
    double bestScore = 0;
    for (Span level; level.end < sections;) {
      level = {level.end, level.end + 1};
      while (crossings[level.end] > 0 &&
             heights[level.end] == heights[level.begin])
        ++level.end;
      const std::optional<Valley> valley = findValley(level);
      if (!valley)
        continue;
      std::fill(choices.begin() + level.begin, choices.begin() + level.end + 1,
                0);
      budget.spend(20 + 2 * int64_t{level.end - level.begin});
      bool isEmpty = true;
      forEachCandidate(level, [&](int index) {
        ++choices[items[index].begin];
        --choices[items[index].end];
        isEmpty = false;
      });
      if (isEmpty)
        return Move{kNoItem, *valley, trail.size()};
      int count = 0;
      for (int section = level.begin; section < level.end; ++section) {
        count += choices[section];
        if (count == 0)
          continue;
        if (const double score =
                failures[section] / measureFreedom(section, count);
            score > bestScore) {
          best = valley;
          bestSection = section;
          bestScore = score;
        }
      }
    }
    if (!best)
      return std::nullopt;
    int item = kNoItem;
    forEachCandidate(best->span, [&](int index) {
      if (spanOf(index).meets({bestSection, bestSection + 1}) &&
          (item == kNoItem || ranks[index] < ranks[item]))
        item = index;
    });
    return Move{item, *best, trail.size()};
  }

  // Each move returns the sections that prove it wrong, if it is.

  std::optional<Span> place(int placed) {
    const Item &item = items[placed];
    const int64_t offset = offsets[placed] = lowest[placed];
    const int64_t top = offset + item.size;
    assign(lowest[placed], kUnbounded);
    for (int section = item.begin; section < item.end; ++section) {
      assign(heights[section], top);
      assign(loads[section], loads[section] - item.size);
      if (section > item.begin)
        assign(crossings[section], crossings[section] - 1);
    }
    budget.spend(20 * int64_t{item.end - item.begin});
    // Items of one span can swap, so one that failed here fails just above too.
    return lift(spanOf(placed), [&](int index) {
      return lowest[index] > offset && spanOf(index) == spanOf(placed)
                 ? top + smallest
                 : top;
    });
  }

  std::optional<Span> exclude(int excluded) {
    const Span span = spanOf(excluded);
    forEachCandidate(span, [&](int index) {
      if (spanOf(index) == span && items[index].size == items[excluded].size)
        assign(lowest[index], lowest[index] + smallest);
    });
    return checkRoom(span);
  }

  std::optional<Span> giveUp(const Valley &valley) {
    const Span span = valley.span;
    if (valley.rim == kUnbounded)
      return valley.banks;
    for (int index = lifetimes.firstItems[span.begin];
         index < lifetimes.firstItems[span.end]; ++index)
      if (isWaiting(index) && items[index].end <= span.end &&
          heights[span.begin] + items[index].size <= valley.rim)
        return valley.banks;
    for (int section = span.begin; section < span.end; ++section)
      assign(heights[section], valley.rim);
    // An item within the valley has nothing to rest on at the rim.
    return lift(span, [&](int index) {
      return span.holds(spanOf(index)) ? valley.rim + smallest : valley.rim;
    });
  }

  /// Raises the bound of each waiting item that meets the span.
  template <typename BoundOf>
  std::optional<Span> lift(Span span, BoundOf boundOf) {
    Span changed = span;
    const int last = lifetimes.firstItems[span.end];
    budget.spend(2 * int64_t{last});
    for (int index = 0; index < last; ++index) {
      if (items[index].end <= span.begin || !isWaiting(index))
        continue;
      if (const int64_t bound = boundOf(index); bound > lowest[index]) {
        assign(lowest[index], bound);
        changed.include(spanOf(index));
      }
    }
    return checkRoom(changed);
  }

  /// In each section, some item must start low enough for the rest to fit.
  std::optional<Span> checkRoom(Span span) {
    budget.spend(2 * int64_t{span.end - span.begin});
    for (int section = span.begin; section < span.end; ++section) {
      const int64_t limit = capacity - loads[section];
      if (loads[section] == 0 || lowest[supports[section]] <= limit)
        continue;
      const int last = lifetimes.firstItems[section + 1] - 1;
      int index = last;
      while (index >= 0 &&
             (items[index].end <= section || lowest[index] > limit))
        --index;
      budget.spend(10 + last - index);
      if (index < 0) {
        failures[section] += 1;
        return explain(section, limit);
      }
      supports[section] = index;
    }
    return std::nullopt;
  }

  /// Sections that keep every waiting item of `section` above `limit`.
  Span explain(int section, int64_t limit) {
    int left = section;
    while (left >= 0 && heights[left] <= limit)
      --left;
    int right = section;
    while (right < lifetimes.countSections() && heights[right] <= limit)
      ++right;
    Span reason{section, section + 1};
    for (int index = 0; index < lifetimes.firstItems[section + 1]; ++index) {
      const Item &item = items[index];
      if (item.end <= section || !isWaiting(index))
        continue;
      if (item.begin <= left)
        reason.include({left, left + 1});
      else if (right < item.end)
        reason.include({right, right + 1});
      else
        reason.include(spanOf(index));
    }
    budget.spend(right - left + lifetimes.firstItems[section + 1]);
    return reason;
  }

  const Lifetimes &lifetimes;
  std::span<const Item> items;
  int64_t capacity;
  std::span<double> failures;
  Budget &budget;
  /// An item that does not rest on the skyline is at least this far above it.
  int64_t smallest = kUnbounded;

  std::vector<int> ranks;
  std::vector<int64_t> offsets;
  /// The lowest offset that each item can have; unbounded once it is placed.
  std::vector<int64_t> lowest;

  std::vector<int64_t> heights;
  /// The waiting bytes in each section.
  std::vector<int64_t> loads;
  /// The waiting items that span each section and the one before it.
  std::vector<int64_t> crossings;
  /// The item that last passed checkRoom() for each section.
  std::vector<int> supports;
  /// Scratch: changes in the count of candidates along a valley.
  std::vector<int> choices;

  std::vector<Move> moves;
  std::vector<std::pair<int64_t *, int64_t>> trail;
  bool exhausted = false;
};

} // namespace

int64_t Backtracker::estimateDescent() const {
  const int64_t items = lifetimes.countItems();
  int64_t steps = items * (5 * int64_t{lifetimes.countSections()} + 2 * items);
  for (const Item &item : lifetimes.items)
    steps += 30 * int64_t{item.end - item.begin};
  return steps;
}

std::optional<Packing> Backtracker::pack(const Order &order, int64_t capacity,
                                         int64_t patience, Budget &budget) {
  for (double &count : failures)
    count = 1 + (count - 1) * kMemory;
  Search search(lifetimes, order, capacity, failures, budget);
  std::optional<Packing> packing = search.run(patience);
  if (search.isExhausted())
    refuted = std::max(refuted, capacity);
  return packing;
}

} // namespace memopt::planning::packers
