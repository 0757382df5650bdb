// Runs the pipeline under ever tighter choices, until a plan fits its budget.

#include "memopt/Transforms/Pipeline.h"

#include "format/Error.h"
#include "memopt/Analysis/MemoryReport.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Support/Module.h"
#include "memopt/Support/Target.h"
#include "memopt/Transforms/Passes.h"

using namespace mlir;

namespace memopt {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

/// A failure that a pass has explained.
struct PassFailed : std::exception {};

/// The peak of a fused module if each value kept a place of its own.
int64_t measureUnoptimized(ModuleOp fused) {
  int64_t largest = 0;
  int64_t launches = 0;
  for (graph::EntryOp entry : fused.getOps<graph::EntryOp>()) {
    int64_t total = 0;
    entry.walk([&](Operation *op) {
      auto kernel = dyn_cast<graph::Kernel>(op);
      auto loop = op->getParentOfType<graph::LoopOp>();
      int64_t bytes = kernel ? alignSize(kernel.getWorkspaceBytes()) : 0;
      for (const Value result : op->getResults())
        if ((kernel || isa<graph::InputOp>(op)) && !findAssignment(result) &&
            llvm::none_of(result.getUsers(), llvm::IsaPred<graph::NextOp>))
          bytes += alignSize(bytesOf(typeOf(result)));
      total += loop ? loop.getCount() * bytes : bytes;
      launches += kernel && !loop ? countLaunches(kernel) : 0;
    });
    largest = std::max(largest, total);
  }
  return Target::of(fused).peakBytes(PersistentRegion(fused).size + largest,
                                     launches);
}

OwningOpRef<ModuleOp> prepare(ModuleOp imported, const PlanOptions &options,
                              const PlanChoices &choices) {
  OwningOpRef<ModuleOp> module = imported.clone();
  PassManager passes(imported.getContext());
  addPreparationPasses(passes, options, choices);
  if (failed(passes.run(*module)))
    throw PassFailed();
  setInteger(*module, attributes::kVersion, kModuleVersion);
  setInteger(*module, attributes::kUnoptimized, measureUnoptimized(*module));
  setText(*module, attributes::kOptions, describeOptions(options));
  return module;
}

struct Plan {
  Plan() = default;

  /// For a limit, or else as small as it gets.
  Plan(ModuleOp fused, int64_t limit) : module(fused.clone()) {
    PassManager passes(fused.getContext());
    passes.addPass(createRematerializeValues({limit}));
    passes.addPass(createShareBuffers());
    passes.addPass(createVerifyPlan());
    if (failed(passes.run(*module)))
      throw PassFailed();
    peakBytes = MemoryReport(*module).peakBytes;
  }

  OwningOpRef<ModuleOp> module;
  int64_t peakBytes = INT64_MAX;
};

/// The plan with the largest chunks that meets a limit, or else the smallest.
Plan searchChunks(ModuleOp imported, const PlanOptions &options, int64_t saving,
                  int64_t limit) {
  Plan smallest;
  OwningOpRef<ModuleOp> smallestFused;
  std::optional<int64_t> lastTurns;
  for (const int64_t rows : {1024, 256, 64}) {
    OwningOpRef<ModuleOp> fused = prepare(imported, options, {rows, saving});
    int64_t turns = 0;
    fused->walk([&](graph::LoopOp loop) { turns += loop.getCount(); });
    if (std::exchange(lastTurns, turns) == turns)
      continue;
    Plan plan(*fused, limit);
    if (limit > 0 && plan.peakBytes > limit)
      plan = Plan(*fused, 0);
    if (plan.peakBytes <= limit)
      return plan;
    if (plan.peakBytes < smallest.peakBytes) {
      smallest = std::move(plan);
      smallestFused = std::move(fused);
    }
  }
  // Memory comes in pages, so a plan with less recomputation may do as well.
  if (limit == 0)
    if (Plan faster(*smallestFused, smallest.peakBytes);
        faster.peakBytes <= smallest.peakBytes)
      return faster;
  return smallest;
}

/// With --quantize=auto, each round also saves what the last was short of.
Plan search(ModuleOp imported, const PlanOptions &options, int64_t limit) {
  for (int64_t saving = limit == 0 ? INT64_MAX : 0;;) {
    Plan plan = searchChunks(imported, options, saving, limit);
    const int64_t saved = measureQuantizationSaving(*plan.module);
    if (options.quantize != "auto" || plan.peakBytes <= limit || saved < saving)
      return plan;
    saving = saved + plan.peakBytes - limit;
  }
}

[[noreturn]] void refuseBudget(int64_t budget, const MemoryReport &smallest,
                               const PlanOptions &options) {
  // Rounded up, so that the figure fits when it is typed back.
  const int64_t peak = smallest.peakBytes;
  const std::string exact =
      peak < 64 * kMiB ? concat(peak) : concat(ceilDiv(peak, kMiB), "MiB");
  std::string message = concat("does not fit in ", describeBytes(budget),
                               "; the smallest plan needs ",
                               describeBytes(peak), " (--budget=", exact, ")");
  const auto addNote = [&](StringRef row, StringRef subject, StringRef remedy) {
    if (smallest.bytesIn(row) > peak / 10)
      message += concat("\nnote: ", subject.str(), " ",
                        describeBytes(smallest.bytesIn(row)), remedy.str());
  };
  if (options.optimizer != "sgd")
    addNote("optimizer", "optimizer state takes",
            options.optimizer == "adamw"
                ? "; --lora-rank or --freeze drops a weight's share, and "
                  "--optimizer=adamw8bit needs a quarter"
                : "; --lora-rank or --freeze drops a weight's share");
  if (options.quantize == "none" || options.quantize == "int8")
    addNote("weights", "weights take",
            options.loraRank
                ? "; --quantize=nf4 stores those of linear layers in 4 bits"
                : "; --lora-rank with --quantize=nf4 stores those of linear "
                  "layers in 4 bits");
  addNote("activations", "activations take",
          "; a smaller batch or length would lower that");
  addNote("runtime", "the CUDA context and libraries take", " in any plan");
  throw DoesNotFit(message);
}

} // namespace

bool isPlanned(ModuleOp module) { return module->hasAttr(attributes::kArena); }

OwningOpRef<ModuleOp> plan(ModuleOp imported, const PlanOptions &options) {
  const bool wantsSmallest =
      StringRef(options.budget).equals_insensitive("min");
  const int64_t budget =
      wantsSmallest || options.budget.empty() ? 0 : parseSize(options.budget);
  int64_t limit = budget;
  if (options.budget.empty()) {
    const int64_t memory = Target::find(options.target).memoryBytes;
    limit = memory > 0 ? memory : INT64_MAX;
  }
  try {
    Plan found = search(imported, options, limit);
    if (!wantsSmallest && found.peakBytes > limit)
      refuseBudget(limit, MemoryReport(*found.module), options);
    setInteger(*found.module, attributes::kBudget,
               wantsSmallest ? found.peakBytes : budget);
    return std::move(found.module);
  } catch (const PassFailed &) {
    return nullptr;
  }
}

} // namespace memopt
