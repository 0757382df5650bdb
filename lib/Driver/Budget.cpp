// Plans for the budget that the options give, or says what would fit.

#include "PlanSearch.h"

#include "Generation.h"
#include "Overlap.h"
#include "Transforms/Rewriting.h"
#include "base/Error.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
namespace {

constexpr int64_t kAllThereIs = INT64_MAX;

/// With --quantize=auto, each round also saves what the last was short of.
/// Weights go to the host only once all are quantized. Since each generated
/// token would fetch them, they then go only if they must.
OwningOpRef<ModuleOp> planWithin(ModuleOp imported, const PlanOptions &options,
                                 int64_t limit) {
  const bool quantizes = options.quantize == "auto";
  if (!quantizes && !options.generator)
    return PlanSearch(imported, options, 0).plan(limit);
  PlanOptions resident = options;
  resident.streams = false;
  for (int64_t saving = 0;;) {
    OwningOpRef<ModuleOp> module =
        PlanSearch(imported, resident, saving).plan(limit);
    const int64_t peak = MemoryReport(*module).runningBytes;
    const int64_t saved = measureQuantizationSaving(*module);
    if (peak <= limit)
      return module;
    if (!quantizes || saved < saving)
      return PlanSearch(imported, options, saving).plan(limit);
    saving = saved + peak - limit;
  }
}

/// The smallest plan sets the size, and a faster one may be no larger.
OwningOpRef<ModuleOp> planSmallest(ModuleOp imported,
                                   const PlanOptions &options) {
  PlanSearch search(imported, options, kAllThereIs);
  return search.plan(MemoryReport(*search.plan(0)).runningBytes);
}

/// The graphs and constants of buckets and of generation take room, which each
/// round makes more of. Without a limit, the plan is the smallest.
OwningOpRef<ModuleOp> planWithBuckets(ModuleOp imported,
                                      ArrayRef<ModuleOp> shorter,
                                      PlanOptions options,
                                      std::optional<int64_t> limit) {
  options.spendsRoom = shorter.empty() && !options.generator;
  const int64_t guess = std::min(limit.value_or(0) / 256, 8 * kMiB) *
                        (std::ssize(shorter) + (options.generator ? 4 : 0));
  for (int64_t reserve = guess;;) {
    OwningOpRef<ModuleOp> module =
        limit ? planWithin(imported, options, *limit - reserve)
              : planSmallest(imported, options);
    if (shorter.empty() && !options.generator)
      return module;
    const int64_t alone = MemoryReport(*module).runningBytes;
    if (!shorter.empty())
      addBuckets(*module, imported, shorter, options);
    if (options.generator)
      addGeneration(*module, options, limit.value_or(0));
    const int64_t together = MemoryReport(*module).runningBytes;
    if (!limit || together <= *limit || alone > *limit - reserve)
      return module;
    // A cache may need room that only a much smaller plan leaves.
    reserve = std::max(together - alone, 2 * reserve - guess);
  }
}

/// The smallest budget under other options; nothing where they do not apply.
std::optional<int64_t> findSmallest(ModuleOp imported,
                                    const PlanOptions &options) {
  const ScopedDiagnosticHandler quiet(imported.getContext(),
                                      [](Diagnostic &) {});
  try {
    return std::max(
        PlanSearch(imported, options, kAllThereIs).estimate(0).bytes,
        Target::find(options.target).startupBytes);
  } catch (const PassFailed &) {
    return std::nullopt;
  }
}

/// Rounded up, so that the figure fits when it is typed back.
std::string describeBudget(int64_t peak) {
  return concat(describeBytes(peak), " (--budget=",
                peak < 64 * kMiB ? concat(peak)
                                 : concat(ceilDiv(peak, kMiB), "MiB"),
                ")");
}

/// Says how much host memory would make the budget hold, if more would.
std::string suggestHost(ModuleOp imported, int64_t budget,
                        const MemoryReport &smallest, PlanOptions options) {
  const Target target = Target::find(options.target);
  if (!target.isGpu())
    return "";
  const int64_t given = options.hostBudget.empty()
                            ? target.hostBytes / options.gpus
                            : parseSize(options.hostBudget, 0);
  options.hostBudget = concat(kAnyHostBytes);
  PlanSearch search(imported, options, kAllThereIs);
  if (const auto least = search.findLeastHost(budget, given);
      least && *least > given)
    return concat("\nnote: it would fit with ", describeHostBudget(*least),
                  "; this plan had ", describeBytes(given));
  const Footprint floor = search.estimate(0);
  return floor.bytes < smallest.peakBytes - smallest.peakBytes / 100 &&
                 floor.hostBytes > given
             ? concat(
                   "\nnote: with ", describeHostBudget(floor.hostBytes),
                   ", it would need ",
                   describeBudget(std::max(floor.bytes, target.startupBytes)))
             : "";
}

std::string listAlternatives(ModuleOp imported, const MemoryReport &smallest,
                             const PlanOptions &options) {
  std::string notes;
  // Gives the size that further options must beat.
  const auto tryBelow = [&](int64_t bytes, StringRef flags,
                            const PlanOptions &changed) {
    const std::optional<int64_t> peak = findSmallest(imported, changed);
    if (!peak || *peak >= bytes - bytes / 100)
      return bytes;
    notes +=
        concat("\nnote: ", flags.str(), " would need ", describeBudget(*peak));
    return *peak;
  };
  const auto tryOptions = [&](StringRef flags, const PlanOptions &changed) {
    return tryBelow(smallest.peakBytes, flags, changed);
  };
  const auto with = [&]<typename T>(PlanOptions changed, T PlanOptions::*field,
                                    const std::type_identity_t<T> &value) {
    changed.*field = value;
    return changed;
  };
  if (options.optimizer == "adamw" &&
      smallest.bytesIn("optimizer") > smallest.peakBytes / 100)
    tryOptions("--optimizer=adamw8bit",
               with(options, &PlanOptions::optimizer, "adamw8bit"));
  if (options.clip && smallest.bytesIn("gradients") > smallest.peakBytes / 50)
    tryOptions("--no-clip", with(options, &PlanOptions::clip, false));
  if (options.quantize == "none" || options.quantize == "int8")
    tryOptions("--quantize=nf4", with(options, &PlanOptions::quantize, "nf4"));
  if (const int64_t rows = findBatchRows(imported);
      rows > 0 && rows % (2 * options.gpus) == 0)
    tryOptions(concat("--gpus=", 2 * options.gpus),
               with(options, &PlanOptions::gpus, 2 * options.gpus));
  if (options.sharding && options.gpus > 1)
    tryOptions("leaving out --sharding",
               with(options, &PlanOptions::sharding, std::nullopt));
  if (!options.loraRank && !options.predictOnly) {
    const PlanOptions adapted = with(options, &PlanOptions::loraRank, 16);
    const int64_t adaptedBytes = tryOptions("--lora-rank=16", adapted);
    tryBelow(adaptedBytes, "--lora-rank=16 --quantize=nf4",
             with(adapted, &PlanOptions::quantize, "nf4"));
  }
  return notes;
}

/// What to say if one GPU needs no more than each of several does.
std::optional<std::string> compareWithOneGpu(ModuleOp imported,
                                             int64_t smallestBytes,
                                             PlanOptions options) {
  const int64_t gpus = std::exchange(options.gpus, 1);
  const int64_t ncclBytes = Target::find(options.target).ncclBytes;
  if (gpus == 1 || ncclBytes == 0)
    return std::nullopt;
  const int64_t alone =
      MemoryReport(*planSmallest(imported, options)).peakBytes;
  if (alone > smallestBytes)
    return std::nullopt;
  return concat("NCCL's own ", describeBytes(ncclBytes), " outweigh what ",
                gpus, " GPUs save: each needs at least ",
                describeBytes(smallestBytes), ", and one alone would need ",
                describeBudget(alone));
}

/// Finding the smallest plans takes time, which a large model is spared: its
/// shards save more than NCCL takes.
void noteIfOneGpuNeedsLess(ModuleOp imported, ModuleOp planned,
                           const PlanOptions &options, bool isSmallest) {
  const MemoryReport report(planned);
  const int64_t state = report.bytesIn("weights") + report.bytesIn("optimizer");
  if (options.gpus == 1 ||
      (!isSmallest && state >= 4 * Target::of(planned).ncclBytes))
    return;
  const int64_t smallest =
      isSmallest ? report.peakBytes
                 : findSmallest(imported, options).value_or(report.peakBytes);
  if (const auto note = compareWithOneGpu(imported, smallest, options))
    appendText(planned, attributes::kNotes, *note);
}

[[noreturn]] void refuseBudget(ModuleOp imported, int64_t budget,
                               const MemoryReport &smallest,
                               const PlanOptions &options) {
  std::string message = concat(
      "does not fit in ", describeBytes(budget), "; the smallest plan needs ",
      describeBudget(smallest.peakBytes), "\nnote: it has");
  for (const auto &[row, bytes] : smallest.breakdown)
    if (bytes > smallest.peakBytes / 20)
      message += concat(message.ends_with("has") ? " " : ", ", row.str(), " ",
                        describeBytes(bytes));
  if (smallest.peakBytes > smallest.runningBytes)
    message += "\nnote: that is what starting CUDA takes, in any plan";
  else
    message += suggestHost(imported, budget, smallest, options) +
               listAlternatives(imported, smallest, options);
  if (const auto note =
          compareWithOneGpu(imported, smallest.peakBytes, options))
    message += "\nnote: " + *note;
  if (smallest.bytesIn("activations") > smallest.peakBytes / 4)
    message += "\nnote: shorter or smaller inputs would lower the activations";
  throw DoesNotFit(message);
}

} // namespace

bool isPlanned(ModuleOp module) { return module->hasAttr(attributes::kArena); }

OwningOpRef<ModuleOp> plan(ModuleOp imported, const PlanOptions &options,
                           ArrayRef<ModuleOp> shorter) {
  const bool wantsSmallest =
      StringRef(options.budget).equals_insensitive("min");
  const int64_t budget =
      wantsSmallest || options.budget.empty() ? 0 : parseSize(options.budget);
  int64_t limit = budget;
  if (options.budget.empty()) {
    const int64_t memory = Target::find(options.target).memoryBytes;
    limit = memory > 0 ? memory : kAllThereIs / 2;
  }
  try {
    OwningOpRef<ModuleOp> module =
        planWithBuckets(imported, shorter, options,
                        wantsSmallest ? std::nullopt : std::optional(limit));
    if (!wantsSmallest && !options.predictOnly) {
      overlapUpload(module, limit, [&](int64_t rest) {
        // Quantizing more to make room would change the model.
        return options.quantize == "auto"
                   ? module->clone()
                   : planWithBuckets(imported, shorter, options, rest);
      });
    }
    recordSmallSteps(*module, wantsSmallest ? 0 : limit);
    if (!wantsSmallest && !options.predictOnly)
      overlapKernels(*module, limit);
    const MemoryReport report(*module);
    if (!wantsSmallest && report.peakBytes > limit)
      refuseBudget(imported, limit, report, options);
    setInteger(*module, attributes::kBudget,
               wantsSmallest ? report.peakBytes : budget);
    noteIfOneGpuNeedsLess(imported, *module, options, wantsSmallest);
    return module;
  } catch (const PassFailed &) {
    return nullptr;
  }
}

std::vector<Footprint> sweepBudgets(ModuleOp imported,
                                    const PlanOptions &options,
                                    int64_t quantizationSaving) {
  constexpr int kSteps = 7;
  PlanSearch search(imported, options, quantizationSaving);
  const auto least = static_cast<double>(search.estimate(0).bytes);
  const auto most = static_cast<double>(search.plainest().bytes);
  std::vector<Footprint> points;
  // Time falls fastest just above the smallest budget, so the steps grow.
  for (int step = 0; step <= kSteps; ++step) {
    const int64_t budget = std::llround(
        least * std::pow(most / least,
                         std::pow(static_cast<double>(step) / kSteps, 1.5)));
    if (const Footprint point = search.estimate(budget);
        points.empty() || point.bytes > points.back().bytes)
      points.push_back(point);
  }
  return points;
}

} // namespace memopt
