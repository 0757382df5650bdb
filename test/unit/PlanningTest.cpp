#include "memopt/Planning/Copies.h"
#include "memopt/Planning/Scheduler.h"

#include "base/Random.h"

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
  const Packing packing = packCopies(copies, Care::Thorough);
  std::vector<int> arena(packing.size + 1, kNone);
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
  return findPlan(problem, {limit}, Care::Quick).schedule;
}

TEST(Scheduler, MeetsEveryLimitFromTheSmallestUp) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Problem problem = makeTrainingStep(seed, 40);
    const int64_t largest = runOnTags(problem, inGivenOrder(problem));
    const int64_t smallest = findPlan(problem, {}, Care::Quick).bytes;
    EXPECT_LT(smallest, largest / 2);
    EXPECT_EQ(fitInto(problem, 2 * largest), inGivenOrder(problem));
    for (int64_t limit = smallest; limit < largest; limit += 13)
      EXPECT_LE(runOnTags(problem, fitInto(problem, limit)), limit);
  }
}

TEST(Scheduler, RunsImpureNodesOnceAndNothingPastItsDeadline) {
  Problem problem = makeTrainingStep(1, 20);
  problem.nodes[25].isPure = problem.nodes[12].isPure = false;
  problem.nodes[5].deadlines = {25};
  const Schedule schedule = fitInto(problem, 0);
  EXPECT_GT(schedule.size(), problem.nodes.size());
  EXPECT_EQ(std::ranges::count(schedule, 12), 1);
  EXPECT_EQ(std::count(std::ranges::find(schedule, 25), schedule.end(), 5), 0);
}

TEST(Scheduler, AnnealingIsNoSlowerAndNoLarger) {
  const Problem problem = makeTrainingStep(3, 40);
  const Plan smallest = findPlan(problem, {}, Care::Quick);
  EXPECT_LE(findPlan(problem, {}, Care::Thorough).bytes, smallest.bytes);
  const Limits limits{2 * smallest.bytes};
  const Plan annealed = findPlan(problem, limits, Care::Thorough);
  EXPECT_LE(runOnTags(problem, annealed.schedule), limits.bytes);
  EXPECT_LT(annealed.seconds, findPlan(problem, limits, Care::Quick).seconds);
  EXPECT_EQ(annealed.schedule,
            findPlan(problem, limits, Care::Thorough).schedule);
}

Problem withOffload(Problem problem, double secondsPerByte) {
  allowOffload(problem, 1, [&](Task task, int64_t size) {
    return Node{.hostBytes = task == Task::Spill ? size : 0,
                .cost = secondsPerByte * static_cast<double>(size),
                .task = task};
  });
  allowWaits(problem);
  return problem;
}

TEST(Scheduler, HidesCopiesBehindKernels) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Problem problem = withOffload(makeTrainingStep(seed, 40), 0.3);
    const Plan plain = findPlan(problem, {1000}, Care::Quick);
    const Plan plan = findPlan(problem, {plain.bytes / 3, 1000}, Care::Quick);
    EXPECT_LE(runOnTags(problem, plan.schedule), plain.bytes / 3);
    EXPECT_GT(sumOf(&Node::cost, problem, plan.schedule), 1.15 * plain.seconds);
    EXPECT_LT(plan.seconds, 1.02 * plain.seconds);
  }
}

TEST(Scheduler, KeepsWithinTheHostsLimit) {
  const Problem problem = withOffload(makeTrainingStep(2, 40), 0.3);
  for (const int64_t host : {0, 10, 50}) {
    const Plan plan = findPlan(problem, {70, host}, Care::Thorough);
    EXPECT_LE(plan.bytes, 70);
    EXPECT_LE(sumOf(&Node::hostBytes, problem, plan.schedule), host);
    EXPECT_GE(sumOf(&Node::hostBytes, problem, plan.schedule), host / 2);
  }
}

} // namespace
} // namespace memopt::planning
