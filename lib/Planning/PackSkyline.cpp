#include "Packers.h"

#include <bit>
#include <climits>

namespace memopt::planning::packers {
namespace {

/// Splitting a group this small costs more than it saves.
constexpr size_t kSmallGroup = 8;

struct Point {
  int begin = 0;
  int end = 0;
  int item = 0;
};

/// Puts points in the order of the leaves of a k-d tree that has room for
/// `leaves` of them.
void arrange(std::span<Point> points, size_t leaves, bool byBegin) {
  if (points.size() <= kSmallGroup) {
    // A full order makes the count of work the same with any nth_element.
    std::ranges::sort(points, {}, &Point::item);
    return;
  }
  const size_t half = leaves / 2;
  if (points.size() <= half) {
    arrange(points, half, byBegin);
    return;
  }
  const auto coordinate = byBegin ? &Point::begin : &Point::end;
  std::ranges::nth_element(
      points, points.begin() + half, {}, [&](const Point &point) {
        return int64_t{point.*coordinate} << 32 | point.item;
      });
  arrange(points.first(half), half, !byBegin);
  arrange(points.subspan(half), half, !byBegin);
}

/// The items that have no offset yet.
class Waiting {
public:
  Waiting(const Lifetimes &lifetimes, std::span<const int> leafOf,
          const Order &order, Budget &budget)
      : lifetimes(lifetimes), leafOf(leafOf), order(order), ranks(order.size()),
        nodes(2 * std::bit_ceil(order.size())), budget(budget) {
    for (int rank = 0; rank < std::ssize(order); ++rank)
      ranks[order[rank]] = rank;
    for (size_t index = 0; index < ranks.size(); ++index) {
      const Item &item = lifetimes.items[index];
      nodes[leafOf[index]] = {ranks[index], item.begin, item.end};
    }
    for (size_t node = nodes.size() / 2 - 1; node > 0; --node)
      nodes[node] = joinChildren(node);
  }

  /// Removes the most urgent item that lies within the sections.
  std::optional<int> takeWithin(int begin, int end) {
    int rank = kGone;
    const int first = lifetimes.firstItems[begin];
    const int last = lifetimes.firstItems[end];
    if (last - first <= kLongestScan) {
      budget.spend(20 + last - first);
      for (int index = first; index < last; ++index)
        rank = std::min(rank, lifetimes.items[index].end <= end ? ranks[index]
                                                                : kGone);
    } else {
      improve(rank, 1, begin, end);
    }
    if (rank == kGone)
      return std::nullopt;
    remove(order[rank]);
    return order[rank];
  }

private:
  static constexpr int kGone = INT_MAX;
  /// Up to this many items, a scan is faster than the tree.
  static constexpr int kLongestScan = 128;

  struct Node {
    bool operator==(const Node &) const = default;

    int bestRank = kGone;
    int latestBegin = -1;
    int earliestEnd = INT_MAX;
  };

  Node joinChildren(size_t node) const {
    const Node &left = nodes[2 * node];
    const Node &right = nodes[2 * node + 1];
    return {std::min(left.bestRank, right.bestRank),
            std::max(left.latestBegin, right.latestBegin),
            std::min(left.earliestEnd, right.earliestEnd)};
  }

  void improve(int &rank, size_t index, int begin, int end) {
    budget.spend(6);
    const Node &node = nodes[index];
    if (node.bestRank >= rank || node.latestBegin < begin ||
        node.earliestEnd > end)
      return;
    if (const Item &best = lifetimes.items[order[node.bestRank]];
        begin <= best.begin && best.end <= end) {
      rank = node.bestRank;
      return;
    }
    const size_t better =
        2 * index + (nodes[2 * index].bestRank == node.bestRank ? 0 : 1);
    improve(rank, better, begin, end);
    improve(rank, better ^ 1U, begin, end);
  }

  void remove(int index) {
    budget.spend(120);
    ranks[index] = kGone;
    nodes[leafOf[index]] = {};
    for (int node = leafOf[index] / 2; node > 0; node /= 2) {
      const Node joined = joinChildren(node);
      if (joined == nodes[node])
        break;
      nodes[node] = joined;
    }
  }

  const Lifetimes &lifetimes;
  std::span<const int> leafOf;
  const Order &order;
  std::vector<int> ranks;
  std::vector<Node> nodes;
  Budget &budget;
};

struct Ledge {
  int begin = 0;
  int end = 0;
  int64_t height = 0;
};

} // namespace

SkylinePacker::SkylinePacker(const Lifetimes &lifetimes)
    : lifetimes(lifetimes), leafOf(lifetimes.items.size()) {
  std::vector<Point> points;
  points.reserve(leafOf.size());
  for (const Item &item : lifetimes.items)
    points.push_back({item.begin, item.end, static_cast<int>(points.size())});
  const size_t leaves = std::bit_ceil(points.size());
  arrange(points, leaves, true);
  for (size_t place = 0; place < points.size(); ++place)
    leafOf[points[place].item] = static_cast<int>(leaves + place);
}

Packing SkylinePacker::pack(const Order &order, Budget &budget) const {
  Packing packing{std::vector<int64_t>(order.size())};
  Waiting waiting(lifetimes, leafOf, order, budget);

  // Valleys do not affect each other, so the leftmost serves as well as the
  // lowest. The ledges on each side of it are a stack that starts with a wall.
  const int sections = lifetimes.countSections();
  std::vector<Ledge> left = {{0, 0, INT64_MAX}};
  std::vector<Ledge> right = {{sections, sections, INT64_MAX}};
  Ledge ledge{0, sections, 0};
  const auto pop = [](std::vector<Ledge> &side) {
    const Ledge nearest = side.back();
    side.pop_back();
    return nearest;
  };
  for (size_t placed = 0; placed < order.size();) {
    if (left.back().height < ledge.height) {
      right.push_back(ledge);
      ledge = pop(left);
    } else if (left.back().height == ledge.height) {
      ledge.begin = pop(left).begin;
    } else if (right.back().height == ledge.height) {
      ledge.end = pop(right).end;
    } else if (right.back().height < ledge.height) {
      left.push_back(ledge);
      ledge = pop(right);
    } else if (const auto index = waiting.takeWithin(ledge.begin, ledge.end)) {
      const Item &item = lifetimes.items[*index];
      packing.offsets[*index] = ledge.height;
      if (ledge.begin < item.begin)
        left.push_back({ledge.begin, item.begin, ledge.height});
      if (item.end < ledge.end)
        right.push_back({item.end, ledge.end, ledge.height});
      ledge = {item.begin, item.end, ledge.height + item.size};
      packing.size = std::max(packing.size, ledge.height);
      ++placed;
    } else {
      ledge.height = std::min(left.back().height, right.back().height);
    }
  }
  return packing;
}

} // namespace memopt::planning::packers
