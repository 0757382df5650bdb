// The order of the passes. A verifier closes each phase.

#include "memopt/Driver/Pipeline.h"

using namespace mlir;

namespace memopt {

void addAdaptPhase(OpPassManager &passes, const PlanOptions &options) {
  const auto listOf = [](ArrayRef<std::string> texts) {
    return SmallVector<std::string>(texts);
  };
  SmallVector<std::string> frozen = listOf(options.freeze);
  if (options.loraRank)
    frozen.emplace_back("*");
  passes.addPass(createSetTarget({options.target}));
  // Before the adapters exist, so that no glob freezes them.
  passes.addPass(createSelectParameters(
      {listOf(options.train), frozen, listOf(options.noQuantize)}));
  if (!options.loss.empty())
    passes.addPass(createAttachLoss({options.loss}));
  // Layers are told by the names and ops that the exporter gave them.
  passes.addPass(createFindLayers());
  if (const std::optional<int64_t> rank = options.loraRank)
    passes.addPass(createInsertLora(
        {*rank, options.loraAlpha.value_or(*rank), options.loraDropout,
         listOf(options.loraTargets), /*freeze=*/false}));
  passes.addPass(createVerifyPhase({"adapt"}));
}

void addRaisePhase(OpPassManager &passes) {
  // The patterns need to see along which axes a value is constant.
  passes.addPass(createSimplifyGraph());
  passes.addPass(createRaiseComposites());
  passes.addPass(createRaiseAttention());
  // The layers' masks are now equal ops, which merge.
  passes.addPass(createSimplifyGraph());
  // A slice moves through a raised norm, and not through its reductions.
  passes.addPass(createSkipUnreadRows());
  passes.addPass(createChooseLayouts());
  passes.addPass(createVerifyPhase({"raise"}));
}

static void startTrainPhase(OpPassManager &passes, const PlanOptions &options) {
  passes.addPass(createDeriveEntries({options.predictOnly}));
  // A step with its own backward pass has gradients of weights that are frozen.
  passes.addPass(createPruneGradients());
  // Every later pass then sees an ordinary model with a smaller batch.
  if (options.rowLengths.empty())
    passes.addPass(createSplitRanks({options.gpus}));
}

static void finishTrainPhase(OpPassManager &passes, const PlanOptions &options,
                             const PlanChoices &choices) {
  // Ranks then divide the micro-batches, so that any of them can take any row.
  if (choices.packing.slots > 0) {
    passes.addPass(createPackRows(choices.packing));
    passes.addPass(createSplitRanks({options.gpus}));
  }
  // Padding goes in before differentiation, which then pads the gradient too.
  passes.addPass(
      createFlattenLogits({choices.logitRows, choices.microBatches}));
  passes.addPass(createCountHits());
  // A gradient takes the types of its forward op.
  passes.addPass(createAssignPrecisions({options.precision}));
  // Weights expand straight to the type of their products.
  passes.addPass(createQuantizeWeights(
      {options.quantize, options.doubleQuant, choices.quantizationSaving}));
  // Each part takes as many steps as the whole, so there are fewer than an
  // MLP's.
  if (choices.microBatches == 1)
    passes.addPass(createSplitRecurrences({choices.rowParts / 2}));
  if (!options.predictOnly) {
    passes.addPass(createDifferentiateLoss());
    passes.addPass(createPruneGradients());
  }
  if (options.precision == "fp8" && !options.predictOnly)
    passes.addPass(createMarkFp8Products());
  // Before the loops, so that every budget rounds the same weights.
  passes.addPass(createMergeAdapters());
  // Loops are then built around the joined kernels.
  passes.addPass(createJoinExpertProducts());
  if (choices.keepsRounded)
    passes.addPass(createKeepRoundedWeights());
  passes.addPass(createVerifyPhase({"train"}));
}

static void addSplitPhase(OpPassManager &passes, const PlanOptions &options,
                          const PlanChoices &choices) {
  // The outer loop comes first, and the others are built inside it.
  passes.addPass(createSplitBatch({choices.microBatches}));
  passes.addPass(createChunkLogits({choices.logitRows}));
  passes.addPass(
      createChunkLayers({choices.rowParts, choices.headParts, choices.spans}));
  passes.addPass(createChunkClasses({choices.classParts}));
  // After the loops, so that a gradient can be scattered in each micro-batch.
  const Sharding sharding = options.sharding.value_or(choices.sharding);
  passes.addPass(
      createShardState({kShardings[static_cast<size_t>(sharding)].str(),
                        options.optimizer == "adamw8bit", choices.offloads}));
  // After sharding, so that ranks gather the codes and not the expanded weight.
  passes.addPass(createSinkDequantize());
  // A rank updates the share of the gradient that it was left with.
  if (!options.predictOnly)
    passes.addPass(createAddOptimizer({options.optimizer, options.clip}));
  passes.addPass(createVerifyPhase({"split"}));
}

void addFusePhase(OpPassManager &passes) {
  // Before a product takes a running sum as its addend.
  passes.addPass(createJoinThinProducts());
  passes.addPass(createPairThinProducts());
  // Not earlier: a whole composite keeps less for its gradient, and has axes.
  passes.addPass(createDecomposeComposites());
  // Its readers are now elementwise ops, into which a product's scale can move.
  passes.addPass(createRoundProducts());
  passes.addPass(createDelayAssignments());
  // The copies that this adds are elementwise, and so fuse.
  addLayoutPasses(passes);
  passes.addPass(createFuseRegions());
  passes.addPass(createBucketCollectives());
  // An update can move up only to where its collective has landed.
  passes.addPass(createHoistUpdates());
  // Last, since a merged kernel waits for the operands of all its parts.
  passes.addPass(createMergeSmallKernels());
  // The scheduler prices kernels by the slots that they usually run.
  passes.addPass(createSkipUnusedSlots());
  passes.addPass(createVerifyPhase({"fuse"}));
}

void addLayoutPasses(OpPassManager &passes) {
  // What an op can read in place depends on its kernel.
  passes.addPass(createChooseKernels());
  passes.addPass(createInsertCopies());
}

void addAdaptingPasses(OpPassManager &passes, const PlanOptions &options) {
  addAdaptPhase(passes, options);
  addRaisePhase(passes);
  startTrainPhase(passes, options);
}

void addTrainingPasses(OpPassManager &passes, const PlanOptions &options,
                       const PlanChoices &choices) {
  finishTrainPhase(passes, options, choices);
  addSplitPhase(passes, options, choices);
  addFusePhase(passes);
  if (choices.spillsParts)
    passes.addPass(createSpillParts());
}

void addSchedulingPasses(OpPassManager &passes,
                         const OffloadVariablesOptions &offload,
                         const ScheduleKernelsOptions &limits) {
  // The scheduler places these copies with its own.
  passes.addPass(createOffloadVariables(offload));
  passes.addPass(createScheduleKernels(limits));
  // Again, for the copies and the repeated kernels.
  passes.addPass(createSkipUnusedSlots());
}

void addPlacingPasses(OpPassManager &passes, int64_t spareBytes) {
  passes.addPass(createShareBuffers({/*share=*/true, spareBytes}));
  passes.addPass(createVerifyPlan());
}

} // namespace memopt
