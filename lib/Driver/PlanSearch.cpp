#include "PlanSearch.h"

#include "Speculation.h"
#include "Tokens.h"
#include "Transforms/Schedule/Offloadable.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"
#include "memopt/Transforms/Passes.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"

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

/// 1, then a few divisors of the batch that each at least double, then all of
/// it.
std::vector<int64_t> listMicroBatches(ModuleOp adapted) {
  constexpr int64_t kMost = 256;
  int64_t batch = 0;
  adapted.walk([&](graph::InputOp input) {
    batch = rankOf(input) > 0 ? std::gcd(batch, shapeOf(input)[0]) : batch;
  });
  std::vector<int64_t> counts = {1};
  for (int64_t count = 2; count <= std::min(batch, kMost); ++count)
    if (batch % count == 0 &&
        (count >= (count > 16 ? 4 : 2) * counts.back() || count == batch))
      counts.push_back(count);
  return counts;
}

/// The ways to cut the batch, from the fewest parts.
std::vector<PlanChoices> listBatchCuts(ModuleOp adapted,
                                       const PlanOptions &options) {
  std::vector<PlanChoices> cuts;
  if (options.rowLengths.empty()) {
    for (const int64_t count : listMicroBatches(adapted))
      cuts.push_back({.microBatches = count});
    return cuts;
  }
  const StepTokens tokens(adapted, options);
  for (const int64_t slots : tokens.listSlots()) {
    const PackRowsOptions packing = tokens.describePacking(slots);
    cuts.push_back({.microBatches = packing.microBatches, .packing = packing});
  }
  return cuts;
}

/// From the fastest to the smallest. Layers are chunked in the whole batch, and
/// where it is split as far as it goes.
std::vector<PlanChoices> listChoices(ModuleOp adapted,
                                     const PlanOptions &options) {
  std::vector<PlanChoices> all;
  const std::vector<PlanChoices> cuts = listBatchCuts(adapted, options);
  for (const PlanChoices &cut : cuts) {
    const auto add = [&](int64_t logitRows, int64_t rowParts,
                         int64_t headParts) {
      PlanChoices &choices = all.emplace_back(cut);
      choices.logitRows = logitRows;
      choices.rowParts = rowParts;
      choices.headParts = headParts;
    };
    all.push_back(cut);
    // A micro-batch that holds any step of packed rows is mostly empty.
    if (&cut != &cuts.back() &&
        (&cut != &cuts.front() || cut.packing.slots > 0))
      continue;
    add(256, 1, 1);
    add(cut.logitRows, 4, 1);
    add(256, 8, 4);
    add(64, 1, 1);
  }
  return all;
}

std::vector<Sharding> listShardings(const PlanOptions &options) {
  using enum Sharding;
  if (options.gpus == 1 || options.sharding)
    return {options.sharding.value_or(Replicated)};
  if (options.predictOnly)
    return {Replicated, Parameters};
  return {Replicated, Optimizer, Gradients, Parameters};
}

bool chunksNoLess(const PlanChoices &lhs, const PlanChoices &rhs) {
  return lhs.sharding == rhs.sharding && lhs.logitRows <= rhs.logitRows &&
         lhs.microBatches >= rhs.microBatches &&
         lhs.packing.slots <= rhs.packing.slots &&
         lhs.rowParts >= rhs.rowParts && lhs.headParts >= rhs.headParts;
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
  hostBudget = options.hostBudget.empty()
                   ? target.hostBytes / std::max<int64_t>(options.gpus, 1)
                   : parseSize(options.hostBudget, 0);
  hostBudget = target.isGpu() ? hostBudget : 0;
  for (const Sharding sharding : listShardings(options)) {
    // These two levels differ only in what micro-batches add up.
    const bool repeats = sharding == Sharding::Gradients && !options.sharding;
    const size_t plain = repeats ? ways.back().plain : ways.size();
    for (PlanChoices choices : listChoices(*adapted, options)) {
      choices.quantizationSaving = quantizationSaving;
      choices.sharding = sharding;
      choices.offloads = hostBudget > 0;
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
  way.turns = {way.choices.packing.slots};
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

int64_t PlanSearch::leastBytes(const Way &way) const {
  return target.runningBytes(PersistentRegion(*way.fused).size -
                             listOffloads(way).back());
}

/// None, the frozen tables, and then the updated variables in steps. Those are
/// fine where the variables are a large part of the plan.
std::vector<int64_t> PlanSearch::listOffloads(const Way &way) const {
  if (options.offloadedBytes)
    return {*options.offloadedBytes};
  const Offloadable variables(*way.fused);
  const int64_t tables = sumBytes(variables.tables);
  const int64_t updated = sumBytes(variables.updated);
  const int64_t steps = std::clamp<int64_t>(
      24 * updated / (PersistentRegion(*way.fused).size + 1), 1, 12);
  std::vector<int64_t> amounts = {0};
  for (int64_t step = 0; step <= steps; ++step)
    if (const int64_t bytes =
            std::min(tables + updated * step / steps, hostBudget);
        bytes > amounts.back())
      amounts.push_back(bytes);
  return amounts;
}

OwningOpRef<ModuleOp> PlanSearch::schedule(const Candidate &candidate,
                                           int64_t limit, bool quick) const {
  OwningOpRef<ModuleOp> module = ways[candidate.way].fused.get().clone();
  runPasses(*module, [&](PassManager &passes) {
    addSchedulingPasses(passes, candidate.offloadedBytes,
                        {limit, hostBudget, quick});
  });
  return module;
}

/// Time is taken to have one lowest point over the amounts. The walk starts at
/// the best amount so far, and goes each way while that may pay.
void PlanSearch::tryWay(size_t index, int64_t limit, Candidate &best) const {
  const Way &way = ways[index];
  const int64_t persistent = PersistentRegion(*way.fused).size;
  std::vector<int64_t> amounts = listOffloads(way);
  std::erase_if(amounts, [&](int64_t bytes) {
    return persistent - bytes > target.plannedLimit(limit);
  });
  // Beyond an amount that leaves nothing to schedule, more only costs.
  while (amounts.size() > 1 &&
         way.unscheduled.bytes - amounts[amounts.size() - 2] <=
             (amounts[amounts.size() - 2] == 0 ? limit : limit - limit / 8))
    amounts.pop_back();
  if (amounts.empty())
    return;

  std::vector<std::optional<Footprint>> known(amounts.size());
  const auto measureAt = [&](int64_t position) {
    std::optional<Footprint> &footprint = known[position];
    if (!footprint)
      footprint =
          measure(*schedule({index, amounts[position]}, limit, /*quick=*/true));
    return *footprint;
  };
  const auto timeAt = [&](int64_t position) {
    const Candidate candidate{index, amounts[position], measureAt(position)};
    if (candidate.footprint.bytes > limit)
      return HUGE_VAL;
    // Among equals, the one that needs less of the host.
    if (std::pair(candidate.footprint.seconds, candidate.offloadedBytes) <
        std::pair(best.footprint.seconds, best.offloadedBytes))
      best = candidate;
    return candidate.footprint.seconds;
  };
  const int64_t last = std::ssize(amounts) - 1;
  const int64_t start =
      best.footprint.bytes > limit
          ? last
          : std::min(last, llvm::lower_bound(amounts, best.offloadedBytes) -
                               amounts.begin());
  const int64_t width = std::min<int64_t>(last + 1, countSpeculations());
  const int64_t lowest =
      std::clamp<int64_t>(start - width / 2, 0, last + 1 - width);
  speculate(*way.fused.get().getContext(), width, [&](size_t task) {
    measureAt(lowest + static_cast<int64_t>(task));
  });
  const double first = timeAt(start);
  if (first > 1.25 * best.footprint.seconds || first == HUGE_VAL)
    return;
  for (const int64_t direction : {-1, 1}) {
    double fastest = first;
    for (int64_t position = start + direction;
         position >= 0 && position <= last; position += direction) {
      const double seconds = timeAt(position);
      if (seconds > 1.02 * fastest)
        break;
      fastest = std::min(fastest, seconds);
    }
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
    if (way.unscheduled.computing < best.footprint.seconds)
      tryWay(index, limit, best);
    if (way.unscheduled.computing >= best.footprint.seconds)
      tooSlow.push_back(way.choices);
  }
  return best;
}

const PlanSearch::Candidate &PlanSearch::findSmallest() {
  if (smallest)
    return *smallest;
  Candidate best;
  // The most sharded come first, since they rule out most of the others.
  auto order = llvm::to_vector(llvm::seq(ways.size()));
  llvm::stable_sort(order, [&](size_t lhs, size_t rhs) {
    return ways[lhs].choices.sharding > ways[rhs].choices.sharding;
  });
  for (const auto [place, index] : llvm::enumerate(order)) {
    if (leastBytes(prepare(ways[index].plain)) >= best.footprint.bytes)
      continue;
    buildAhead(ArrayRef(order).drop_front(place));
    if (repeatsEarlier(index))
      continue;
    Candidate candidate{index, listOffloads(ways[index]).back()};
    candidate.footprint = measure(*schedule(candidate, 0, /*quick=*/true));
    if (candidate.footprint.bytes < best.footprint.bytes)
      best = candidate;
  }
  return smallest.emplace(best);
}

OwningOpRef<ModuleOp> PlanSearch::finish(const Candidate &candidate,
                                         int64_t limit) {
  OwningOpRef<ModuleOp> module = schedule(candidate, limit, /*quick=*/false);
  runPasses(*module, [](PassManager &passes) {
    passes.enableVerifier();
    addPlacingPasses(passes);
  });
  const auto record = [&](StringRef bytes, StringRef time,
                          const Footprint &footprint) {
    setInteger(*module, bytes, footprint.bytes);
    setInteger(*module, time, std::llround(1e9 * footprint.seconds));
  };
  setText(*module, attributes::kOptions, describeOptions(options));
  const Way &plain = prepare(ways[candidate.way].plain);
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
    if (OwningOpRef<ModuleOp> module = finish(fastest, limit); fits(module))
      return module;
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
