#include "memopt/Driver/Pipeline.h"

#include "memopt/Transforms/Passes.h"

using namespace mlir;

namespace memopt {

void addAdaptingPasses(OpPassManager &passes, const PlanOptions &options) {
  const auto listOf = [](ArrayRef<std::string> texts) {
    return SmallVector<std::string>(texts);
  };
  SmallVector<std::string> frozen = listOf(options.freeze);
  if (options.loraRank)
    frozen.emplace_back("*");
  passes.addPass(createSetTarget({options.target}));
  passes.addPass(createSelectParameters({listOf(options.train), frozen}));
  if (!options.loss.empty())
    passes.addPass(createAttachLoss({options.loss}));
  passes.addPass(createFindLayers());
  if (const std::optional<int64_t> rank = options.loraRank)
    passes.addPass(createInsertLora(
        {*rank, options.loraAlpha.value_or(*rank), options.loraDropout,
         listOf(options.loraTargets), /*freeze=*/false}));
  passes.addPass(createSimplifyGraph());
  passes.addPass(createRaiseComposites());
  passes.addPass(createRaiseAttention());
  passes.addPass(createSimplifyGraph());
  passes.addPass(createSkipUnreadRows());
  passes.addPass(createChooseLayouts());
  passes.addPass(createDeriveEntries({options.predictOnly}));
  passes.addPass(createSplitRanks({options.gpus}));
}

void addTrainingPasses(OpPassManager &passes, const PlanOptions &options,
                       const PlanChoices &choices) {
  passes.addPass(
      createFlattenLogits({choices.logitRows, choices.microBatches}));
  passes.addPass(createCountHits());
  passes.addPass(createAssignPrecisions({options.precision}));
  if (options.quantize != "none")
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
  passes.addPass(createSplitBatch({choices.microBatches}));
  passes.addPass(createChunkLogits({choices.logitRows}));
  passes.addPass(createChunkLayers({choices.rowParts, choices.headParts}));
  const Sharding sharding = options.sharding.value_or(choices.sharding);
  passes.addPass(
      createShardState({kShardings[static_cast<size_t>(sharding)].str(),
                        options.optimizer == "adamw8bit", choices.offloads}));
  passes.addPass(createSinkDequantize());
  if (!options.predictOnly)
    passes.addPass(createAddOptimizer({options.optimizer, options.clip}));
  passes.addPass(createDecomposeComposites());
  passes.addPass(createDelayAssignments());
  passes.addPass(createResolveLayouts());
  passes.addPass(createFuseRegions());
  passes.addPass(createBucketCollectives());
  passes.addPass(createHoistUpdates());
  passes.addPass(createMergeSmallKernels());
}

} // namespace memopt
