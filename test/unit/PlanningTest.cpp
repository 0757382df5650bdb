#include "memopt/Planning/Rematerialize.h"

#include "format/Random.h"

#include <algorithm>
#include <gtest/gtest.h>

namespace memopt::planning {
namespace {

/// A chain with skip connections, and a backward pass that reads it in reverse.
Problem makeTrainingStep(uint64_t seed, int layers) {
  const auto draw = [&](int limit) {
    seed = mixBits(seed);
    return static_cast<int>(seed % limit);
  };
  Problem problem;
  for (int index = 0; index < 2 * layers; ++index) {
    Node node{.outputs = {index}, .cost = 1.0 + draw(9)};
    node.isPure = index > 0 && index < 2 * layers - 1;
    if (index > 0) {
      node.inputs = {index - 1};
      node.overwrites = {{index - 1, index}};
    }
    if (index > layers)
      node.inputs.push_back(2 * layers - index - 1);
    else if (index > 2 && draw(3) == 0)
      node.inputs.push_back(index - 2);
    node.workspace = draw(2);
    problem.nodes.push_back(node);
    problem.sizes.push_back(4 + draw(3));
  }
  return problem;
}

/// Runs a schedule on an arena whose cells hold the number of a tensor, and
/// returns the arena's size.
int64_t runOnTags(const Problem &problem, const Schedule &schedule) {
  const std::vector<Copy> copies = findCopies(problem, schedule);
  const Packing packing = packCopies(copies);
  std::vector<int> arena(packing.size, kNone);
  std::vector<int64_t> places(problem.sizes.size());
  size_t next = 0;
  for (int step = 0; step < std::ssize(schedule); ++step) {
    for (const int tensor : problem.nodes[schedule[step]].inputs)
      EXPECT_EQ(std::count(&arena[places[tensor]],
                           &arena[places[tensor]] + problem.sizes[tensor],
                           tensor),
                problem.sizes[tensor]);
    for (; next < copies.size() && copies[next].written == step; ++next) {
      std::fill_n(&arena[packing.offsets[next]], copies[next].size,
                  copies[next].tensor);
      if (copies[next].tensor != kNone)
        places[copies[next].tensor] = packing.offsets[next];
    }
  }
  return packing.size;
}

Schedule fitInto(const Problem &problem, int64_t limit) {
  return rematerialize(problem, [=](size_t) { return limit; });
}

TEST(Rematerialize, MeetsEveryLimitFromTheSmallestUp) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Problem problem = makeTrainingStep(seed, 40);
    const int64_t largest = runOnTags(problem, inGivenOrder(problem));
    const int64_t smallest = runOnTags(problem, fitInto(problem, 0));
    EXPECT_LT(smallest, largest / 2);
    EXPECT_EQ(fitInto(problem, largest), inGivenOrder(problem));
    for (int64_t limit = smallest; limit < largest; limit += 13)
      EXPECT_LE(runOnTags(problem, fitInto(problem, limit)), limit);
  }
}

TEST(Rematerialize, RunsImpureNodesOnceAndNothingPastItsDeadline) {
  Problem problem = makeTrainingStep(1, 20);
  problem.nodes[25].isPure = problem.nodes[12].isPure = false;
  problem.nodes[5].deadline = 25;
  const Schedule schedule = fitInto(problem, 0);
  EXPECT_GT(schedule.size(), problem.nodes.size());
  EXPECT_EQ(std::ranges::count(schedule, 12), 1);
  EXPECT_EQ(std::count(std::ranges::find(schedule, 25), schedule.end(), 5), 0);
}

TEST(Pack, ReusesTheGapThatADeadBufferLeaves) {
  const std::vector<Interval> buffers = {
      {0, 2, 8}, {1, 4, 4}, {2, 4, 3}, {2, 3, 5}};
  const Packing packing = pack(buffers);
  EXPECT_EQ(packing.offsets, (std::vector<int64_t>{0, 8, 5, 0}));
  EXPECT_EQ(packing.size, 12);
}

} // namespace
} // namespace memopt::planning
