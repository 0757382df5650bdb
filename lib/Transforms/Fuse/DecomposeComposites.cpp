#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "kernels/fused/Registers.h"

#include <map>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_DECOMPOSECOMPOSITES
#include "memopt/Transforms/Passes.h.inc"

namespace {

bool reducesLongRows(Operation *op) {
  auto reduce = dyn_cast<graph::ReduceOp>(op);
  return reduce && !reduce.reduces(0) &&
         shapeOf(reduce.getInput()).back() > kMostColumnsInRegisters;
}

/// A gradient repeats its op's reductions, which for a long row means reading
/// it again. Only they are shared: a shared elementwise op would be stored.
void shareLongReductions(ModuleOp module) {
  std::map<std::vector<const void *>, Value> firsts;
  DenseMap<Value, Value> equals;
  rewriteEach(module, [&](graph::Builder &, Operation *op) -> Value {
    if (!isPure(op) || op->getNumResults() != 1 || op->getNumRegions() > 0)
      return nullptr;
    const Value result = op->getResult(0);
    std::vector<const void *> key = {
        op->getBlock(), op->getName().getAsOpaquePointer(),
        op->getAttrDictionary().getAsOpaquePointer(),
        result.getType().getAsOpaquePointer()};
    for (const Value operand : op->getOperands())
      key.push_back(equals.lookup_or(operand, operand).getAsOpaquePointer());
    const Value first = firsts.emplace(std::move(key), result).first->second;
    equals[result] = first;
    return first != result && reducesLongRows(op) ? first : nullptr;
  });
}

/// A norm's input is stored for its gradient. A skip connection normalizes that
/// again, so the result is stored only in the 16 bits that products read.
void repeatWideNorms(ModuleOp module) {
  module.walk([](graph::LayerNormOp norm) {
    const Value wide = norm.getResult();
    if (!elementOf(wide).isF32() ||
        shapeOf(wide).back() > kMostColumnsInRegisters)
      return;
    SmallVector<OpOperand *> skips;
    bool isRounded = false;
    for (OpOperand &use : wide.getUses()) {
      Operation *reader = use.getOwner();
      while (isa<graph::ViewLike>(reader) && reader->hasOneUse())
        reader = *reader->user_begin();
      if (!isa<graph::MapOp>(reader))
        return;
      if (!elementOf(reader->getResult(0)).isF32())
        isRounded = true;
      else
        skips.push_back(&use);
    }
    if (isRounded && skips.size() == 1)
      skips[0]->set(OpBuilder(skips[0]->getOwner())
                        .clone(*norm.getOperation())
                        ->getResult(0));
  });
}

struct DecomposeComposites
    : impl::DecomposeCompositesBase<DecomposeComposites> {
  void runOnOperation() override {
    repeatWideNorms(getOperation());
    for (bool changed = true; std::exchange(changed, false);) {
      rewriteEach(
          getOperation(), [&](graph::Builder &b, Operation *op) -> Value {
            auto composite = dyn_cast<graph::Composite>(op);
            const Value expanded = composite ? composite.decompose(b) : nullptr;
            if (!expanded)
              return nullptr;
            changed = true;
            return b.cast(expanded, elementOf(op->getResult(0)));
          });
    }
    shareLongReductions(getOperation());
  }
};

} // namespace
} // namespace memopt
