#include "memopt/Planning/Packing.h"

#include "base/Random.h"

#include <algorithm>
#include <gtest/gtest.h>
#include <numeric>

namespace memopt::planning {
namespace {

using Buffers = std::vector<Interval>;

constexpr int64_t kAmpleEffort = 2'000'000;

struct Draws {
  int64_t operator()(int64_t limit) {
    seed = mixBits(seed);
    return static_cast<int64_t>(seed % limit);
  }

  uint64_t seed = 0;
};

bool liveTogether(const Interval &a, const Interval &b) {
  return std::max(a.lower, b.lower) < std::min(a.upper, b.upper);
}

testing::AssertionResult isValid(const Buffers &buffers, const Packing &packing,
                                 int64_t alignment = 1) {
  if (packing.offsets.size() != buffers.size())
    return testing::AssertionFailure() << "the count of offsets is wrong";
  int64_t size = 0;
  for (size_t a = 0; a < buffers.size(); ++a) {
    const int64_t bottom = packing.offsets[a];
    const int64_t top = bottom + buffers[a].size;
    if (bottom < 0 || bottom % alignment != 0)
      return testing::AssertionFailure() << a << " is at " << bottom;
    if (buffers[a].lower < buffers[a].upper)
      size = std::max(size, top);
    for (size_t b = 0; b < a; ++b)
      if (liveTogether(buffers[a], buffers[b]) &&
          std::max(bottom, packing.offsets[b]) <
              std::min(top, packing.offsets[b] + buffers[b].size))
        return testing::AssertionFailure() << a << " overlaps " << b;
  }
  if (size != packing.size)
    return testing::AssertionFailure()
           << "the size is " << size << ", not " << packing.size;
  return testing::AssertionSuccess();
}

/// The size that first fit reaches in the order given.
int64_t fitInOrder(const Buffers &buffers) {
  std::vector<std::pair<int64_t, const Interval *>> placed;
  int64_t size = 0;
  for (const Interval &buffer : buffers) {
    int64_t offset = 0;
    for (const auto &[bottom, other] : placed)
      if (liveTogether(buffer, *other) && bottom < offset + buffer.size)
        offset = std::max(offset, bottom + other->size);
    const std::pair entry(offset, &buffer);
    placed.insert(std::ranges::upper_bound(placed, entry), entry);
    size = std::max(size, offset + buffer.size);
  }
  return size;
}

int64_t fitLargestFirst(Buffers buffers) {
  std::ranges::stable_sort(buffers, {}, [](const Interval &buffer) {
    return std::pair(-buffer.size, buffer.lower);
  });
  return fitInOrder(buffers);
}

/// Sizes are multiples of 64.
Buffers makeRandom(uint64_t seed, int count, int64_t longest) {
  Draws draw{seed};
  Buffers buffers;
  for (int index = 0; index < count; ++index) {
    const int64_t lower = draw(count) - count / 2;
    buffers.push_back({lower, lower + 1 + draw(longest), 64 * (1 + draw(100))});
  }
  return buffers;
}

/// Buffers that tile a rectangle of the given height, so they fit it exactly.
Buffers makePuzzle(uint64_t seed, int64_t steps, int64_t height) {
  Draws draw{seed};
  Buffers buffers;
  std::vector<int64_t> skyline(steps);
  for (auto first = skyline.begin(); *first < height;
       first = std::ranges::min_element(skyline)) {
    const int64_t floor = *first;
    const auto last = std::find_if(
        first, skyline.end(), [&](int64_t level) { return level != floor; });
    const int64_t length = 1 + draw(last - first);
    int64_t size = std::min(height - floor, 1 + draw(height / 4));
    // Meeting a neighbour's top lets later buffers bridge the two.
    if (first != skyline.begin() && draw(2) == 0)
      size = first[-1] - floor;
    std::fill_n(first, length, floor + size);
    const int64_t lower = first - skyline.begin();
    buffers.push_back({lower, lower + length, size});
  }
  return buffers;
}

TEST(MeasureLoad, CountsABufferUpToButNotAtItsUpperEnd) {
  EXPECT_EQ(measureLoad({}), 0);
  EXPECT_EQ(measureLoad(Buffers{{0, 2, 8}, {2, 4, 5}}), 8);
  EXPECT_EQ(measureLoad(Buffers{{0, 3, 8}, {2, 4, 5}, {2, 2, 100}}), 13);
}

TEST(Pack, ReusesTheRoomOfADeadBuffer) {
  const Buffers buffers = {{0, 2, 8}, {1, 4, 4}, {2, 4, 3}, {2, 3, 5}};
  const Packing packing = pack(buffers);
  EXPECT_TRUE(isValid(buffers, packing));
  EXPECT_EQ(packing.size, 12);
}

TEST(Pack, GivesNoRoomToEmptyBuffers) {
  EXPECT_EQ(pack({}).size, 0);
  EXPECT_EQ(packWithin({}, -1, kAmpleEffort).size, 0);
  const Buffers buffers = {{0, 9, 0}, {3, 3, 100}, {5, 2, 100}, {0, 9, 4}};
  for (const Packing &packing :
       {pack(buffers), packWithin(buffers, 0, kAmpleEffort)}) {
    EXPECT_EQ(packing.offsets, std::vector<int64_t>(4));
    EXPECT_EQ(packing.size, 4);
  }
}

TEST(Pack, TakesExtremeTimesAndSizes) {
  constexpr int64_t kHuge = int64_t{1} << 60;
  const Buffers buffers = {{INT64_MIN, INT64_MAX, kHuge},
                           {INT64_MIN, 0, kHuge},
                           {0, INT64_MAX, kHuge + 1}};
  const Packing packing = packWithin(buffers, 0, INT64_MAX);
  EXPECT_TRUE(isValid(buffers, packing));
  EXPECT_EQ(packing.size, 2 * kHuge + 1);
}

TEST(Pack, IsValidAlignedAndNoWorseThanLargestFirst) {
  for (int seed = 0; seed < 300; ++seed) {
    const Buffers buffers = makeRandom(seed, 1 + seed, 2 << seed % 8);
    const Packing packing = pack(buffers);
    ASSERT_TRUE(isValid(buffers, packing, 64)) << seed;
    EXPECT_GE(packing.size, measureLoad(buffers)) << seed;
    EXPECT_LE(packing.size, fitLargestFirst(buffers)) << seed;
  }
}

TEST(Pack, StacksTheNestedLifetimesOfATrainingStep) {
  constexpr int64_t kLayers = 3000;
  Draws draw;
  Buffers buffers;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    const int64_t size = 1 + draw(1000);
    const int64_t backward = 2 * kLayers - layer;
    buffers.push_back({layer, backward, size});
    buffers.push_back({layer, layer + 1, 1 + draw(1000)});
    buffers.push_back({backward - 1, backward + 1, size});
  }
  const Packing packing = pack(buffers);
  EXPECT_TRUE(isValid(buffers, packing));
  EXPECT_LE(packing.size, measureLoad(buffers) * 1001 / 1000);
}

TEST(PackWithin, SolvesPuzzlesThatGreedyPassesMiss) {
  constexpr int64_t kHeight = 1000;
  int missed = 0;
  for (int seed = 0; seed < 100; ++seed) {
    const Buffers buffers = makePuzzle(seed, 6 + seed % 3, kHeight);
    missed += pack(buffers).size > kHeight ? 1 : 0;
    const Packing packing = packWithin(buffers, kHeight, kAmpleEffort);
    ASSERT_TRUE(isValid(buffers, packing)) << seed;
    EXPECT_EQ(packing.size, kHeight) << seed;
  }
  EXPECT_GE(missed, 25);
}

TEST(PackWithin, StopsAtTheOptimumWhenTheLoadIsOutOfReach) {
  const Buffers buffers = {{0, 2, 2}, {0, 6, 5}, {0, 1, 2},
                           {1, 3, 1}, {1, 4, 1}, {2, 3, 1},
                           {2, 4, 1}, {3, 6, 2}, {4, 6, 2}};
  // Some order of first fit is optimal.
  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  int64_t optimum = INT64_MAX;
  do {
    Buffers ordered;
    for (const int index : order)
      ordered.push_back(buffers[index]);
    optimum = std::min(optimum, fitInOrder(ordered));
  } while (std::ranges::next_permutation(order).found);
  ASSERT_GT(optimum, measureLoad(buffers));

  const Packing packing = packWithin(buffers, 0, INT64_MAX);
  EXPECT_TRUE(isValid(buffers, packing));
  EXPECT_EQ(packing.size, optimum);
}

TEST(PackWithin, IsPackWhenThatFitsOrThereIsNoEffort) {
  const Buffers buffers = makeRandom(1, 500, 200);
  const Packing quick = pack(buffers);
  ASSERT_GT(quick.size, measureLoad(buffers));
  EXPECT_EQ(packWithin(buffers, quick.size, kAmpleEffort).offsets,
            quick.offsets);
  EXPECT_EQ(packWithin(buffers, 0, 0).offsets, quick.offsets);
}

TEST(PackWithin, GainsOnPackAndRepeatsItself) {
  for (const int count : {300, 1500, 8000}) {
    const Buffers buffers = makeRandom(count, count, 100);
    const Packing packing = packWithin(buffers, 0, 100'000);
    EXPECT_TRUE(isValid(buffers, packing, 64)) << count;
    EXPECT_LT(packing.size, pack(buffers).size) << count;
    EXPECT_EQ(packWithin(buffers, 0, 100'000).offsets, packing.offsets)
        << count;
  }
}

} // namespace
} // namespace memopt::planning
