#include "executor/Lanes.h"

#include <bitset>
#include <gtest/gtest.h>
#include <random>

using namespace memopt;

namespace {

using Waits = std::vector<int64_t>;

TEST(Lanes, ReadersOfOneValueRunSideBySide) {
  Lanes lanes;
  EXPECT_EQ(lanes.add({{0, 8, true}}), Waits{});
  EXPECT_EQ(lanes.add({{0, 8, false}, {8, 16, true}}), Waits{0});
  EXPECT_EQ(lanes.add({{0, 8, false}, {16, 24, true}}), Waits{0});
  // Its place is reused.
  EXPECT_EQ(lanes.add({{7, 8, true}}), (Waits{2, 1}));
  EXPECT_EQ(lanes.add({Lanes::kEverything}), Waits{3});
}

TEST(Lanes, EveryConflictKeepsItsOrder) {
  constexpr int64_t kLaunches = 500;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 dice(seed);
    Lanes lanes;
    std::vector<std::vector<Lanes::Access>> uses(kLaunches);
    std::vector<std::bitset<kLaunches>> ended(kLaunches);
    int64_t overlapping = 0;
    for (int64_t launch = 0; launch < kLaunches; ++launch) {
      for (const bool writes : {false, false, true}) {
        const uintptr_t begin = dice() % (uintptr_t{64} << seed % 8);
        uses[launch].push_back({begin, begin + 1 + dice() % 8, writes});
      }
      for (const int64_t wait : lanes.add(uses[launch]))
        (ended[launch] |= ended[wait]).set(wait);
      for (int64_t earlier = 0; earlier < launch; ++earlier) {
        if (ended[launch][earlier])
          continue;
        ++overlapping;
        for (const Lanes::Access &own : uses[launch])
          for (const Lanes::Access &other : uses[earlier])
            ASSERT_TRUE((!own.writes && !other.writes) ||
                        own.end <= other.begin || other.end <= own.begin);
      }
    }
    EXPECT_GT(overlapping, 0);
  }
}

} // namespace
