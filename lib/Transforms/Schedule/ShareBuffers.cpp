#include "memopt/Transforms/Passes.h"

#include "EntryLowering.h"
#include "SlowPaths.h"
#include "base/Error.h"
#include "memopt/Planning/Copies.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SHAREBUFFERS
#include "memopt/Transforms/Passes.h.inc"

namespace {

planning::Packing placeApart(ArrayRef<planning::Copy> copies) {
  planning::Packing packing;
  for (const planning::Copy &copy : copies)
    packing.offsets.push_back(
        std::exchange(packing.size, packing.size + copy.size));
  return packing;
}

/// Whether it has many kernels, and short ones.
bool leavesCardIdle(double seconds, size_t launches) {
  return launches >= 200 && seconds < 50e-6 * static_cast<double>(launches);
}

/// A kernel that reuses a place must wait for those that used it, and so cannot
/// run beside them. One on a large value fills the card alone.
void spreadOut(planning::Packing &packing, ArrayRef<planning::Copy> copies,
               int64_t spare) {
  constexpr int64_t kLargest = 28 * kMiB;
  for (const int steps : {24, 8}) {
    std::vector<planning::Copy> longer = copies;
    for (planning::Copy &copy : longer)
      copy.lastStep += copy.size <= kLargest ? steps : 0;
    planning::Packing wider = packCopies(longer);
    if (wider.size - packing.size <= std::min(spare, packing.size / 8)) {
      packing = std::move(wider);
      return;
    }
  }
}

/// Gives the values of one entry their offsets.
struct Placer {
  /// Places a block's values from `base` on, and returns the bytes they take.
  std::optional<int64_t> place(Block &block, int64_t base, bool share,
                               int64_t spare = 0) {
    const std::optional<StorageModel> model =
        StorageModel::build(block, target, planning::Care::Thorough);
    if (!model)
      return std::nullopt;
    const planning::Schedule order = inGivenOrder(model->problem);
    const std::vector<planning::Copy> copies =
        findCopies(model->problem, order);
    planning::Packing packing =
        share ? packCopies(copies, planning::Care::Thorough)
              : placeApart(copies);
    const planning::Timing own = predictTiming(model->problem, order);
    if (share && spare > 0 && leavesCardIdle(own.seconds, order.size()))
      spreadOut(packing, copies, spare);
    for (const auto [copy, offset] : llvm::zip(copies, packing.offsets))
      (copy.tensor == planning::kNone
           ? places.workspaces[model->kernels[copy.written]]
           : places.values[model->values[copy.tensor]]) = base + offset;
    // Apart, since the scheduler has counted them so.
    for (const bool spilled : {false, true})
      placeOnHost(*model, copies, spilled);
    // A loop's workspace has room only for a body that shares.
    for (graph::LoopOp loop : block.getOps<graph::LoopOp>())
      place(*loop.getBody(), places.workspaces.lookup(loop), true);
    timing = own;
    return packing.size;
  }

  void placeOnHost(const StorageModel &model, ArrayRef<planning::Copy> copies,
                   bool spilled) {
    const planning::Packing packing = packOnHost(model, copies, spilled);
    for (const auto [copy, offset] : llvm::zip(copies, packing.offsets)) {
      const Value value =
          copy.tensor == planning::kNone ? nullptr : model.values[copy.tensor];
      if (value && liesOnHost(value) &&
          isa<graph::SpillOp>(value.getDefiningOp()) == spilled)
        places.values[value] = hostEnd + offset;
    }
    hostEnd += packing.size;
  }

  const Target &target;
  int64_t hostEnd = 0;
  Places places;
  planning::Timing timing;
};

struct ShareBuffers : impl::ShareBuffersBase<ShareBuffers> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Target target = Target::of(module);
    const PersistentRegion persistent(module);
    OpBuilder b(&getContext());
    for (auto [variable, offset] : persistent.offsets) {
      b.setInsertionPointAfter(variable);
      exec::PlaceOp::create(b, variable.getLoc(), variable.getSymName(),
                            offset);
    }

    int64_t transient = 0;
    int64_t hostBytes = persistent.hostSize;
    for (auto [index, entry] :
         llvm::enumerate(llvm::to_vector(module.getOps<graph::EntryOp>()))) {
      Placer placer{target, persistent.hostSize, Places()};
      const std::optional<int64_t> size =
          placer.place(*entry.getBody(), persistent.size, share,
                       index == 0 ? spare.getValue() : 0);
      if (!size)
        return signalPassFailure();
      transient = std::max(transient, *size);
      hostBytes = std::max(hostBytes, placer.hostEnd);
      if (index == 0) {
        setInteger(module, attributes::kStepTime,
                   std::llround(1e9 * placer.timing.seconds));
        if (placer.timing.linkWait > 0)
          setInteger(module, attributes::kLinkWait,
                     std::llround(1e9 * placer.timing.linkWait));
        noteSlowPaths(entry, placer.timing.seconds);
      }
      lowerEntry(entry, persistent, placer.places, target);
    }
    if (hostBytes > 0) {
      setInteger(module, attributes::kHostPersistent, persistent.hostSize);
      setInteger(module, attributes::kHost, hostBytes);
      setInteger(module, attributes::kHostFrozen, persistent.hostFrozenSize);
    }
    setInteger(module, attributes::kVersion, kModuleVersion);
    setInteger(module, attributes::kPersistent, persistent.size);
    setInteger(module, attributes::kArena, persistent.size + transient);
  }
};

} // namespace
} // namespace memopt
