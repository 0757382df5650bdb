#include "memopt/Support/Module.h"
#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "WideRegion.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_CHUNKLAYERS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// An adapter's second factor widens far more, and belongs to its layer.
bool startsMlp(MatmulOp product) {
  return rankOf(product) == 2 && isWeight(product.getRhs()) &&
         !isWeight(product.getLhs()) &&
         shapeOf(product)[1] > product.getDepth() &&
         shapeOf(product)[1] <= 16 * product.getDepth();
}

std::optional<WideRegion> findRegion(ExpertMatmulOp product, int64_t parts) {
  return WideRegion::aroundExperts(product, parts);
}

std::optional<WideRegion> findRegion(MatmulOp product, int64_t parts) {
  return startsMlp(product) ? WideRegion::aroundProduct(product, parts)
                            : std::nullopt;
}

template <typename Product>
void chunkRows(Block &block, int64_t most) {
  DenseSet<Operation *> done;
  for (const Product product : llvm::to_vector(block.getOps<Product>())) {
    for (int64_t parts = most; parts > 1 && !done.contains(product); --parts) {
      if (const auto region = findRegion(product, parts)) {
        done.insert_range(region->getChunking().members.keys());
        region->buildLoops();
      }
    }
  }
  eraseDeadOps(block);
}

/// Attention and its gradient get the same groups, and so the same dropout.
void chunkHeads(Block &block, int64_t most) {
  // Last first, so that a gradient still finds the ops that made its queries.
  for (Operation *op : llvm::filter_to_vector(
           llvm::make_pointer_range(llvm::reverse(block)),
           llvm::IsaPred<AttentionOp, AttentionGradOp, LinearAttentionOp,
                         LinearAttentionGradOp>)) {
    for (int64_t parts = most; parts > 1; --parts) {
      if (const auto region = WideRegion::beforeAttention(op, parts)) {
        region->buildLoops();
        break;
      }
    }
  }
  eraseDeadOps(block);
}

struct ChunkLayers : impl::ChunkLayersBase<ChunkLayers> {
  using Base::Base;

  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation())) {
      Operation *owner = block->getParentOp();
      if (isa<LoopOp>(owner) && !isBatchLoop(owner))
        continue;
      // Their values are the widest, so no other loop may claim their ends.
      chunkRows<ExpertMatmulOp>(*block, rowParts);
      chunkRows<MatmulOp>(*block, rowParts);
      chunkHeads(*block, headParts);
    }
  }
};

} // namespace
} // namespace memopt
