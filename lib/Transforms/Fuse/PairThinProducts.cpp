#include "memopt/Transforms/Passes.h"

#include "ThinProducts.h"
#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"
#include "kernels/thin_pair/Contract.h"
#include "memopt/Support/Target.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_PAIRTHINPRODUCTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// A smaller matrix is read from the cache, and its launches cost more.
constexpr int64_t kLeastElements = int64_t{1} << 23;

bool narrowsByWeight(MatmulOp product) {
  const Value matrix = product.getLhs();
  return isPlainProduct(product) && countOf(matrix) >= kLeastElements &&
         typeOf(matrix).getElementTypeBitWidth() == 16 &&
         elementOf(product) == elementOf(matrix) &&
         isWeight(product.getRhs()) &&
         ThinPairForm::suits(product.getDepth(), shapeOf(product)[1]) &&
         hasAlignedRows(layoutOf(matrix));
}

/// Whether `sum` is transpose(matrix) * thin, or the transpose of that.
bool sumsRowsOf(MatmulOp sum, MatmulOp narrowing, bool isTransposed) {
  const Value matrix = narrowing.getLhs();
  const Value own = sum->getOperand(isTransposed ? 1 : 0);
  if (!isPlainProduct(sum) || countOf(own) != countOf(matrix) ||
      sum.getDepth() != shapeOf(matrix)[0] ||
      shapeOf(sum)[isTransposed ? 0 : 1] != shapeOf(narrowing)[1])
    return false;
  Layout layout = layoutOf(own);
  if (!isTransposed)
    std::swap(layout.axes[0], layout.axes[1]);
  return readAlike(layout, layoutOf(matrix));
}

bool pair(MatmulOp narrowing, MatmulOp sum, bool isTransposed) {
  const bool sumsFirst = sum->isBeforeInBlock(narrowing);
  Operation *last = sumsFirst ? narrowing : sum;
  if (!sinkReaders({sumsFirst ? sum : narrowing}, last))
    return false;
  graph::Builder b(last);
  auto both = b.make<ThinPairOp>(narrowing.getType(), sum.getType(),
                                 narrowing.getLhs(), narrowing.getRhs(),
                                 isTransposed ? b.swapAxes(sum.getLhs(), 0, 1)
                                              : sum.getRhs());
  both.setTransposed(isTransposed);
  narrowing.replaceAllUsesWith(both.getForRows());
  sum.replaceAllUsesWith(both.getForColumns());
  return true;
}

void pairIn(Block &block) {
  DenseMap<Value, SmallVector<std::pair<MatmulOp, bool>>> readers;
  SmallVector<MatmulOp> narrowing;
  for (MatmulOp product : block.getOps<MatmulOp>()) {
    for (const bool isRhs : {false, true})
      readers[layoutOf(product->getOperand(isRhs ? 1 : 0)).root].emplace_back(
          product, isRhs);
    if (narrowsByWeight(product))
      narrowing.push_back(product);
  }
  // Each of an adapter's two pairs needs a result of the other, so the wider
  // wins.
  llvm::stable_sort(narrowing, [](MatmulOp lhs, MatmulOp rhs) {
    return lhs.getDepth() > rhs.getDepth();
  });
  for (MatmulOp product : narrowing)
    for (auto [sum, isRhs] : readers[layoutOf(product.getLhs()).root])
      if (!sum->use_empty() && sumsRowsOf(sum, product, isRhs) &&
          pair(product, sum, isRhs))
        break;
  eraseDeadOps(block);
}

struct PairThinProducts : impl::PairThinProductsBase<PairThinProducts> {
  void runOnOperation() override {
    if (Target::of(getOperation()).getMmaDepth() > 0)
      llvm::for_each(blocksOf(getOperation()),
                     [](Block *block) { pairIn(*block); });
  }
};

} // namespace
} // namespace memopt
