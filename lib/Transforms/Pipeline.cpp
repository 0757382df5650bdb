#include "memopt/Transforms/Pipeline.h"

#include "format/Error.h"
#include "memopt/Analysis/MemoryReport.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Support/Module.h"
#include "memopt/Transforms/Passes.h"

#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;

namespace memopt {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

std::string describeOptions(const PlanOptions &options) {
  std::string text = "--optimizer=" + options.optimizer;
  const auto add = [&](StringRef flag, ArrayRef<std::string> values) {
    for (const std::string &value : values)
      if (!value.empty())
        text += concat(" --", flag.str(), "=", value);
  };
  add("precision", options.precision);
  add("loss", options.loss);
  add("freeze", options.freeze);
  add("train", options.train);
  return options.clip ? text : text + " --no-clip";
}

/// A copy of a fused module, planned for a budget or else as small as it gets.
OwningOpRef<ModuleOp> planFor(ModuleOp fused, int64_t budget) {
  OwningOpRef<ModuleOp> module = fused.clone();
  PassManager passes(fused.getContext());
  passes.addPass(createRematerializeValues({budget}));
  passes.addPass(createShareBuffers());
  passes.addPass(createVerifyPlan());
  return succeeded(passes.run(*module)) ? std::move(module) : nullptr;
}

/// The peak of a fused module if each value kept a place of its own.
int64_t measureUnoptimized(ModuleOp fused) {
  const Target target = Target::of(fused);
  int64_t largest = 0;
  int64_t launches = 0;
  for (graph::EntryOp entry : fused.getOps<graph::EntryOp>()) {
    int64_t total = 0;
    for (Operation &op : *entry.getBody()) {
      auto kernel = dyn_cast<graph::Kernel>(op);
      launches += kernel ? 1 : 0;
      total += kernel ? alignSize(kernel.getWorkspaceBytes()) : 0;
      for (const Value result : op.getResults())
        if ((kernel || isa<graph::InputOp>(op)) && !findAssignment(result))
          total += alignSize(bytesOf(typeOf(result)));
    }
    largest = std::max(largest, total);
  }
  return target.peakBytes(PersistentRegion(fused).size + largest, launches);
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
  if (options.optimizer == "adamw")
    addNote("optimizer", "optimizer state takes",
            "; --freeze drops a weight's share, and --optimizer=sgd has none");
  addNote("activations", "activations take",
          "; a smaller batch or length would lower that");
  addNote("runtime", "the CUDA context and libraries take", " in any plan");
  throw DoesNotFit(message);
}

} // namespace

int64_t parseSize(StringRef text) {
  const StringRef trimmed = text.trim();
  const StringRef digits =
      trimmed.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  const std::string unit = trimmed.drop_front(digits.size()).trim().lower();
  double amount = 0;
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  for (const auto [index, letter] : llvm::enumerate(StringRef("kmgt"))) {
    if (unit == concat(letter) || unit == concat(letter, "i") ||
        unit == concat(letter, "ib"))
      scale = std::pow(1024, index + 1);
    else if (unit == concat(letter, "b"))
      scale = std::pow(1000, index + 1);
  }
  if (digits.getAsDouble(amount) ||
      !(amount * scale >= 1 && amount * scale < 1e18))
    fail("'", text.str(),
         "' is not a size, such as 16GiB, 16 GB, 1.5g or 800MiB");
  return static_cast<int64_t>(amount * scale);
}

void addPreparationPasses(OpPassManager &passes, const PlanOptions &options) {
  passes.addPass(createSetTarget({options.target}));
  passes.addPass(
      createSelectParameters({{options.train.begin(), options.train.end()},
                              {options.freeze.begin(), options.freeze.end()}}));
  if (!options.loss.empty())
    passes.addPass(createAttachLoss({options.loss}));
  passes.addPass(createSimplifyGraph());
  passes.addPass(createRaiseComposites());
  passes.addPass(createRaiseAttention());
  passes.addPass(createSimplifyGraph());
  passes.addPass(createDeriveEntries());
  passes.addPass(createAssignPrecisions({options.precision}));
  passes.addPass(createDifferentiateLoss());
  passes.addPass(createAddOptimizer({options.optimizer, options.clip}));
  passes.addPass(createDecomposeComposites());
  passes.addPass(createResolveLayouts());
  passes.addPass(createFuseRegions());
}

bool isPlanned(ModuleOp module) { return module->hasAttr(attributes::kArena); }

OwningOpRef<ModuleOp> plan(ModuleOp imported, const PlanOptions &options) {
  const bool wantsSmallest =
      StringRef(options.budget).equals_insensitive("min");
  int64_t budget =
      wantsSmallest || options.budget.empty() ? 0 : parseSize(options.budget);

  PassManager passes(imported.getContext());
  addPreparationPasses(passes, options);
  if (failed(passes.run(imported)))
    return nullptr;
  setInteger(imported, attributes::kVersion, kModuleVersion);
  setInteger(imported, attributes::kUnoptimized, measureUnoptimized(imported));
  imported->setAttr(
      attributes::kOptions,
      StringAttr::get(imported.getContext(), describeOptions(options)));

  int64_t limit = budget;
  if (options.budget.empty()) {
    const int64_t memory = Target::of(imported).memoryBytes;
    limit = memory > 0 ? memory : INT64_MAX;
  }
  OwningOpRef<ModuleOp> planned = planFor(imported, limit);
  if (planned && MemoryReport(*planned).peakBytes > limit && !wantsSmallest)
    planned = planFor(imported, 0);
  if (!planned)
    return nullptr;
  const MemoryReport report(*planned);
  if (wantsSmallest) {
    // Memory comes in pages, so a plan with less recomputation may do as well.
    budget = report.peakBytes;
    if (auto faster = planFor(imported, budget);
        faster && MemoryReport(*faster).peakBytes <= budget)
      planned = std::move(faster);
  } else if (report.peakBytes > limit) {
    refuseBudget(limit, report, options);
  }
  setInteger(*planned, attributes::kBudget, budget);
  return planned;
}

} // namespace memopt
