#include "memopt/Transforms/Passes.h"

#include "SlotFlow.h"
#include "base/Error.h"
#include "memopt/Support/Module.h"
#include "memopt/Support/RowPacking.h"

#include <cmath>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SKIPUNUSEDSLOTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// What a usual step runs of a kernel's work, or of a loop's turns.
double findUsualShare(Operation *op, const Slots &slots,
                      const RowPacking &packing) {
  const auto count = static_cast<double>(slots.count);
  if (slots.counter == graph::Counter::MicroBatches)
    return packing.usualTurns / count;
  // Slots run in steps of 64, or of about a twelfth.
  const double wanted = slots.counter == graph::Counter::Labels
                            ? packing.usualLabels
                            : packing.usualTokens;
  const double used = wanted + std::max(32.0, wanted / 24);
  auto loop = dyn_cast<LoopOp>(op);
  if (!loop && slots.count == packing.slots)
    return used / count;
  // The last turn is half full, on average.
  const double each =
      loop ? count / static_cast<double>(loop.getCount()) : count;
  const double turns = std::max(1.0, used / each + 0.5);
  return loop ? turns * each / count : used / (turns * each);
}

struct SkipUnusedSlots : impl::SkipUnusedSlotsBase<SkipUnusedSlots> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const std::optional<RowPacking> packing = RowPacking::of(module);
    if (!packing)
      return;
    for (EntryOp entry : module.getOps<EntryOp>()) {
      const SlotFlow flow(entry);
      entry.walk([&](Kernel kernel) {
        setExtent(kernel, describe(kernel, flow.uses.lookup(kernel), *packing));
      });
      if (!flow.obstacle)
        continue;
      const std::string note =
          concat("'", entry.getSymName().str(),
                 "' runs all its slots in every "
                 "step, since ",
                 flow.obstacle->getName().stripDialect().str(), " in '",
                 labelOf(flow.obstacle).str(), "' cannot leave any out");
      if (!llvm::is_contained(getTexts(module, attributes::kNotes), note))
        appendText(module, attributes::kNotes, note);
    }
  }

  ExtentAttr describe(Operation *op, const SlotFlow::Use &use,
                      const RowPacking &packing) {
    if (!use.isShortened)
      return nullptr;
    const double share = findUsualShare(op, use.slots, packing);
    return ExtentAttr::get(
        &getContext(), use.slots.counter, use.slots.count, use.sums,
        std::clamp<int64_t>(std::llround(1000 * share), 1, 1000));
  }
};

} // namespace
} // namespace memopt
