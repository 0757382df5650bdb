#include "PlanSearch.h"

#include "Choices.h"
#include "Speculation.h"
#include "base/Error.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"
#include "memopt/Transforms/Passes.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"

#include <set>

using namespace mlir;

namespace memopt {
namespace {

/// Only the plan that is kept is verified, since that takes as long as a pass.
void runPasses(ModuleOp module, function_ref<void(PassManager &)> add) {
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  add(passes);
  if (failed(passes.run(module)))
    throw PassFailed();
}

Footprint measure(ModuleOp module) {
  const std::optional<Footprint> footprint = Footprint::measure(module);
  if (!footprint)
    throw PassFailed();
  return *footprint;
}

/// The bytes of a block if each value kept a place of its own, and its
/// launches.
std::pair<int64_t, int64_t> measureApart(Block &block) {
  int64_t bytes = 0;
  int64_t launches = 0;
  for (Operation &op : block) {
    auto kernel = dyn_cast<graph::Kernel>(op);
    if (auto loop = dyn_cast<graph::LoopOp>(op)) {
      const auto [turnBytes, turnLaunches] = measureApart(*loop.getBody());
      bytes += loop.getCount() * turnBytes;
      launches += loop.getCount() * turnLaunches;
    }
    bytes += kernel ? alignSize(kernel.getWorkspaceBytes()) : 0;
    launches += kernel ? kernel.getLaunches() : 0;
    for (const Value result : op.getResults())
      if ((kernel || isa<graph::InputOp>(op)) && !findAssignment(result) &&
          llvm::none_of(result.getUsers(), llvm::IsaPred<graph::NextOp>))
        bytes += alignSize(bytesOf(typeOf(result)));
  }
  return {bytes, launches};
}

int64_t measureUnoptimized(ModuleOp fused) {
  const Target target = Target::of(fused);
  int64_t largest = 0;
  for (graph::EntryOp entry : fused.getOps<graph::EntryOp>()) {
    const auto [bytes, launches] = measureApart(*entry.getBody());
    largest = std::max(largest, bytes + target.overheadOf(launches, 0));
  }
  return target.runningBytes(PersistentRegion(fused).size + largest);
}

/// A CUDA graph takes memory for each launch, and gains nothing where kernels
/// take far longer to run than to launch. Says whether the step goes without.
bool dropGraph(ModuleOp fused, double seconds) {
  constexpr double kLongKernel = 100e-6;
  Target target = Target::of(fused);
  const int64_t launches =
      measureApart(
          *graph::EntryOp(*fused.getOps<graph::EntryOp>().begin()).getBody())
          .second;
  if (target.overheadOf(launches, 0) < 64 * kMiB ||
      seconds < kLongKernel * static_cast<double>(launches))
    return false;
  target.bytesPerLaunch = 0;
  target.attachTo(fused);
  setInteger(fused, attributes::kDirect, 1);
  return true;
}

/// Weights on the host take its memory, and slow evaluation and generation more
/// than training. So they must gain a little.
double rank(double seconds, const OffloadVariablesOptions &offload) {
  return offload.weights > 0 ? 1.03 * seconds : seconds;
}

} // namespace

PlanSearch::PlanSearch(ModuleOp imported, const PlanOptions &options,
                       int64_t quantizationSaving)
    : options(options), adapted(imported.clone()) {
  runPasses(*adapted, [&](PassManager &passes) {
    passes.enableVerifier();
    addAdaptingPasses(passes, options);
  });
  target = Target::of(*adapted);
  hostBudget = options.hostBudget.empty() ? target.hostBytes
                                          : parseSize(options.hostBudget, 0);
  hostBudget = target.isGpu() ? hostBudget : 0;
  for (const Sharding sharding : listShardings(options)) {
    // These two levels differ only in what micro-batches add up.
    const bool repeats = sharding == Sharding::Gradients && !options.sharding;
    const size_t plain = repeats ? ways.back().plain : ways.size();
    for (PlanChoices choices : listChoices(*adapted, options, hostBudget > 0)) {
      choices.quantizationSaving = quantizationSaving;
      choices.sharding = sharding;
      if (!repeats || choices.microBatches > 1)
        ways.push_back({choices, plain});
    }
  }
  // Ranks of packed rows are split in each way, and NCCL takes memory.
  if (!options.rowLengths.empty())
    target = Target::of(*prepare(0).fused);
}

void PlanSearch::build(Way &way) const {
  OwningOpRef<ModuleOp> fused = adapted.get().clone();
  runPasses(*fused, [&](PassManager &passes) {
    addTrainingPasses(passes, options, way.choices);
  });
  if (failed(verify(*fused)))
    throw PassFailed();
  way.unscheduled = measure(*fused);
  if (dropGraph(*fused, way.unscheduled.computing))
    way.unscheduled = measure(*fused);
  way.turns = {way.choices.packing.slots, way.unscheduled.hostBytes};
  fused->walk(
      [&](graph::Sequential op) { way.turns.push_back(op.countSteps()); });
  way.fused = std::move(fused);
}

const PlanSearch::Way &PlanSearch::prepare(size_t index) {
  Way &way = ways[index];
  if (!way.fused)
    build(way);
  way.isReached = true;
  return way;
}

void PlanSearch::buildAhead(ArrayRef<size_t> likely) {
  if (ways[likely.front()].fused)
    return;
  const auto missing = llvm::filter_to_vector(
      likely, [&](size_t index) { return !ways[index].fused; });
  speculate(*adapted->getContext(),
            std::min(missing.size(), countSpeculations()),
            [&](size_t task) { build(ways[missing[task]]); });
}

bool PlanSearch::repeatsEarlier(size_t way) {
  const std::vector<int64_t> &turns = prepare(way).turns;
  return std::any_of(ways.begin(), ways.begin() + static_cast<int64_t>(way),
                     [&](const Way &earlier) {
                       return earlier.isReached && earlier.turns == turns &&
                              earlier.choices.sharding ==
                                  ways[way].choices.sharding;
                     });
}

/// Ranks share the frozen part of the machine's memory, and divide the rest.
int64_t PlanSearch::findHostRoom(int64_t frozenBytes) const {
  const int64_t ranks =
      options.hostBudget.empty() ? std::max<int64_t>(options.gpus, 1) : 1;
  frozenBytes = std::min(frozenBytes, hostBudget);
  return frozenBytes + (hostBudget - frozenBytes) / ranks;
}

int64_t PlanSearch::findHostRoom(const Way &way, const Offload &offload) const {
  return findHostRoom(
      way.choices.sharding == Sharding::Parameters ? 0 : offload.weights);
}

double PlanSearch::Way::countSweeps() const {
  return choices.packing.slots > 0 ? choices.packing.usualTurns
                                   : static_cast<double>(choices.microBatches);
}

std::vector<std::vector<Offload>> PlanSearch::listPaths(const Way &way) const {
  if (options.offload)
    return {{*options.offload}};
  // Each micro-batch needs the weights twice, and the link is never quite full.
  const auto hidden =
      static_cast<int64_t>(0.4 * way.unscheduled.computing *
                           target.hostBandwidth / way.countSweeps());
  const auto listWithin = [&](int64_t room) {
    return Offloads(*way.fused, hidden, room - way.unscheduled.hostBytes);
  };
  Offloads offloads = listWithin(findHostRoom(0));
  if (!options.streams || offloads.streaming.empty())
    return {offloads.resident};
  if (findHostRoom(0) < hostBudget)
    for (const Offload &offload : listWithin(hostBudget).streaming)
      if (totalOf(offload) > totalOf(offloads.streaming.back()) &&
          totalOf(offload) + way.unscheduled.hostBytes <=
              findHostRoom(way, offload))
        offloads.streaming.push_back(offload);
  return {offloads.resident, offloads.streaming};
}

int64_t PlanSearch::leastBytes(const Way &way) const {
  return target.runningBytes(PersistentRegion(*way.fused).size -
                             totalOf(listPaths(way).back().back()));
}

OwningOpRef<ModuleOp> PlanSearch::schedule(const Candidate &candidate,
                                           int64_t limit, bool quick) const {
  const Way &way = ways[candidate.way];
  OwningOpRef<ModuleOp> module = way.fused.get().clone();
  runPasses(*module, [&](PassManager &passes) {
    addSchedulingPasses(passes, candidate.offload,
                        {limit, findHostRoom(way, candidate.offload), quick});
  });
  return module;
}

Footprint PlanSearch::measureQuickly(const Candidate &candidate,
                                     int64_t limit) const {
  const Footprint footprint =
      measure(*schedule(candidate, limit, /*quick=*/true));
  // The sums of gradients and the results of loops come on top of the
  // variables.
  return footprint.hostBytes >
                 findHostRoom(ways[candidate.way], candidate.offload)
             ? Candidate().footprint
             : footprint;
}

/// Leaves out the amounts that cannot fit, and those that cannot win.
void PlanSearch::prune(const Way &way, int64_t limit, const Candidate &best,
                       std::vector<Offload> &path) const {
  const int64_t persistent = PersistentRegion(*way.fused).size;
  std::erase_if(path, [&](const Offload &offload) {
    const double sweeping =
        way.countSweeps() *
        static_cast<double>(offload.weights +
                            std::max<int64_t>(offload.weights - limit, 0)) /
        target.hostBandwidth;
    return persistent - totalOf(offload) + way.unscheduled.workingBytes >
               target.plannedLimit(limit) ||
           rank(std::max(way.unscheduled.computing, sweeping), offload) >
               rank(best.footprint.seconds, best.offload);
  });
  // Beyond an amount that leaves nothing to schedule, more only costs.
  while (path.size() > 1 &&
         way.unscheduled.bytes - totalOf(path.end()[-2]) <=
             (totalOf(path.end()[-2]) == 0 ? limit : limit - limit / 8))
    path.pop_back();
}

/// Time is taken to have one lowest point over the amounts. The walk starts at
/// the best amount so far, or where half of the device is free, and goes each
/// way while that may pay.
void PlanSearch::walk(size_t index, ArrayRef<Offload> path, int64_t limit,
                      Candidate &best) const {
  const Way &way = ways[index];
  std::vector<std::optional<Footprint>> known(path.size());
  const auto measureAt = [&](int64_t position) {
    std::optional<Footprint> &footprint = known[position];
    if (!footprint)
      footprint = measureQuickly({index, path[position]}, limit);
    return *footprint;
  };
  const auto timeAt = [&](int64_t position) {
    const Candidate candidate{index, path[position], measureAt(position)};
    if (candidate.footprint.bytes > limit)
      return HUGE_VAL;
    // Among equals, the one that needs less of the host.
    const auto order = [](const Candidate &each) {
      return std::pair(rank(each.footprint.seconds, each.offload),
                       totalOf(each.offload));
    };
    if (order(candidate) < order(best))
      best = candidate;
    return candidate.footprint.seconds;
  };
  const int64_t last = std::ssize(path) - 1;
  const bool streams = path.back().weights > 0;
  const bool follows =
      best.footprint.bytes <= limit && streams == (best.offload.weights > 0);
  const int64_t wanted = follows
                             ? totalOf(best.offload)
                             : PersistentRegion(*way.fused).size - limit / 2;
  int64_t start =
      std::min(last, llvm::partition_point(path, [&](const Offload &offload) {
                       return totalOf(offload) < wanted;
                     }) - path.begin());
  const int64_t width = std::min<int64_t>(last + 1, countSpeculations());
  const int64_t lowest =
      std::clamp<int64_t>(start - width / 2, 0, last + 1 - width);
  speculate(*way.fused.get().getContext(), width, [&](size_t task) {
    measureAt(lowest + static_cast<int64_t>(task));
  });
  if (!follows && timeAt(start) == HUGE_VAL && timeAt(last) < HUGE_VAL)
    start = last;
  const double first = timeAt(start);
  if (first > (streams && follows ? 1.04 : 1.25) * best.footprint.seconds ||
      first == HUGE_VAL)
    return;
  for (const int64_t direction : {-1, 1}) {
    double fastest = first;
    int misses = 0;
    for (int64_t position = start + direction;
         position >= 0 && position <= last && misses < 2;
         position += direction) {
      const double seconds = timeAt(position);
      if (seconds > 1.02 * fastest)
        break;
      misses = seconds < 0.998 * fastest ? 0 : misses + 1;
      fastest = std::min(fastest, seconds);
    }
  }
}

void PlanSearch::tryWay(size_t index, int64_t limit, Candidate &best) const {
  for (std::vector<Offload> &path : listPaths(ways[index])) {
    prune(ways[index], limit, best, path);
    if (!path.empty())
      walk(index, path, limit, best);
  }
}

PlanSearch::Candidate PlanSearch::findFastest(int64_t limit) {
  Candidate best;
  std::vector<PlanChoices> tooSlow;
  const auto isPromising = [&](size_t index) {
    return llvm::none_of(tooSlow, [&](const PlanChoices &slow) {
      return chunksNoLess(ways[index].choices, slow);
    });
  };
  for (size_t index = 0; index < ways.size(); ++index) {
    const Way &way = ways[index];
    // More sharding has nothing to win from a level that needs no other lever.
    if (index > 0 && way.plain == index && best.footprint.bytes <= limit &&
        ways[ways[best.way].plain].unscheduled.bytes <= limit)
      break;
    if (!isPromising(index) || leastBytes(prepare(way.plain)) > limit)
      continue;
    buildAhead(
        llvm::filter_to_vector(llvm::seq(index, ways.size()), isPromising));
    if (repeatsEarlier(index))
      continue;
    tryWay(index, limit, best);
    if (way.unscheduled.computing >= rank(best.footprint.seconds, best.offload))
      tooSlow.push_back(way.choices);
  }
  return best;
}

const PlanSearch::Candidate &PlanSearch::findSmallest() {
  if (smallest)
    return *smallest;
  Candidate best;
  // The most sharded and chunked come first, since they rule out most of the
  // others.
  auto order = llvm::to_vector(llvm::reverse(llvm::seq(ways.size())));
  llvm::stable_sort(order, [&](size_t lhs, size_t rhs) {
    return ways[lhs].choices.sharding > ways[rhs].choices.sharding;
  });
  std::set<std::pair<Sharding, std::vector<int64_t>>> tried;
  for (const auto [place, index] : llvm::enumerate(order)) {
    if (leastBytes(prepare(ways[index].plain)) >= best.footprint.bytes)
      continue;
    buildAhead(ArrayRef(order).drop_front(place));
    const Way &way = prepare(index);
    if (leastBytes(way) + way.unscheduled.workingBytes > best.footprint.bytes ||
        !tried.emplace(way.choices.sharding, way.turns).second)
      continue;
    const std::vector<Offload> path = listPaths(way).back();
    for (const Offload &offload : llvm::reverse(path)) {
      const int64_t left = PersistentRegion(*way.fused).size - totalOf(offload);
      if (target.runningBytes(left + way.unscheduled.workingBytes) >
          best.footprint.bytes)
        break;
      const Footprint footprint = measureQuickly({index, offload}, 0);
      if (footprint.bytes <= best.footprint.bytes &&
          footprint.bytes < INT64_MAX)
        best = {index, offload, footprint};
      if (footprint.bytes < INT64_MAX)
        break;
    }
  }
  return smallest.emplace(best);
}

/// What a plan that needs no scheduling leaves, less room for Overlap.h.
int64_t PlanSearch::findSpareBytes(const Candidate &candidate,
                                   int64_t limit) const {
  if (!options.spendsRoom || !target.isGpu() || options.predictOnly ||
      totalOf(candidate.offload) > 0)
    return 0;
  return std::max<int64_t>(
      limit - ways[candidate.way].unscheduled.bytes - 192 * kMiB, 0);
}

PlanSearch::Candidate PlanSearch::keepRounded(const Candidate &chosen,
                                              int64_t limit) {
  if (options.gpus > 1 || findSpareBytes(chosen, limit) == 0)
    return chosen;
  Way way{ways[chosen.way].choices, ways[chosen.way].plain};
  way.choices.keepsRounded = true;
  build(way);
  ways.push_back(std::move(way));
  const Candidate rounded{ways.size() - 1, {}, ways.back().unscheduled};
  const double gain = chosen.footprint.seconds - rounded.footprint.seconds;
  if (findSpareBytes(rounded, limit) > 0 &&
      gain > std::max(chosen.footprint.seconds / 500, 10e-6))
    return rounded;
  ways.pop_back();
  return chosen;
}

OwningOpRef<ModuleOp> PlanSearch::finish(const Candidate &candidate,
                                         int64_t limit) const {
  OwningOpRef<ModuleOp> module = schedule(candidate, limit, /*quick=*/false);
  runPasses(*module, [&](PassManager &passes) {
    passes.enableVerifier();
    addPlacingPasses(passes, findSpareBytes(candidate, limit));
  });
  const auto record = [&](StringRef bytes, StringRef time,
                          const Footprint &footprint) {
    setInteger(*module, bytes, footprint.bytes);
    setInteger(*module, time, std::llround(1e9 * footprint.seconds));
  };
  setText(*module, attributes::kOptions, describeOptions(options));
  const Way &plain = ways[ways[candidate.way].plain];
  setInteger(*module, attributes::kUnoptimized,
             measureUnoptimized(*plain.fused));
  record(attributes::kShared, attributes::kSharedTime, plain.unscheduled);
  record(attributes::kChunked, attributes::kChunkedTime,
         ways[candidate.way].unscheduled);
  return module;
}

OwningOpRef<ModuleOp> PlanSearch::plan(int64_t limit) {
  const auto fits = [&](const OwningOpRef<ModuleOp> &module) {
    return MemoryReport(*module).runningBytes <= limit;
  };
  if (const Candidate fastest = findFastest(limit);
      fastest.footprint.bytes <= limit)
    if (Finished best{fastest, finish(keepRounded(fastest, limit), limit)};
        fits(best.module)) {
      if (target.isGpu() && !options.offload) {
        tryRivals(best, limit);
        noteFasterHost(*best.module, best.candidate, limit);
        noteLargerBatch(*best.module, best.candidate);
      }
      return std::move(best.module);
    }
  // A thorough plan may fit where no quick one does.
  OwningOpRef<ModuleOp> module = finish(findSmallest(), 0);
  if (fits(module))
    if (OwningOpRef<ModuleOp> faster = finish(findSmallest(), limit);
        fits(faster))
      return faster;
  return module;
}

Footprint PlanSearch::estimate(int64_t limit) {
  const Footprint fastest = findFastest(limit).footprint;
  return fastest.bytes <= limit ? fastest : findSmallest().footprint;
}

} // namespace memopt
