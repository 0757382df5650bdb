#include "memopt/Transforms/Passes.h"

#include "EntryLowering.h"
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

/// Places the values of a block from `base` on, and returns the bytes they
/// take.
std::optional<int64_t> placeBlock(Block &block, int64_t base, bool share,
                                  const Target &target, Places &places) {
  const std::optional<StorageModel> model = StorageModel::build(block, target);
  if (!model)
    return std::nullopt;
  const std::vector<planning::Copy> copies =
      findCopies(model->problem, inGivenOrder(model->problem));
  const planning::Packing packing =
      share ? packCopies(copies) : placeApart(copies);
  for (const auto [copy, offset] : llvm::zip(copies, packing.offsets)) {
    if (copy.tensor == planning::kNone)
      places.workspaces[model->kernels[copy.written]] = base + offset;
    else
      places.values[model->values[copy.tensor]] = base + offset;
  }
  // A loop's workspace has room only for a body that shares.
  for (graph::LoopOp loop : block.getOps<graph::LoopOp>())
    placeBlock(*loop.getBody(), places.workspaces.lookup(loop), true, target,
               places);
  return packing.size;
}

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
    for (graph::EntryOp entry :
         llvm::to_vector(module.getOps<graph::EntryOp>())) {
      Places places;
      const std::optional<int64_t> size =
          placeBlock(*entry.getBody(), persistent.size, share, target, places);
      if (!size)
        return signalPassFailure();
      transient = std::max(transient, *size);
      lowerEntry(entry, persistent, places, target);
    }
    setInteger(module, attributes::kPersistent, persistent.size);
    setInteger(module, attributes::kArena, persistent.size + transient);
  }
};

} // namespace
} // namespace memopt
