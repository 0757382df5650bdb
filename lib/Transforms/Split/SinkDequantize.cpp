#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SINKDEQUANTIZE
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

struct SinkDequantize : impl::SinkDequantizeBase<SinkDequantize> {
  void runOnOperation() override {
    rewriteEach(getOperation(), [](graph::Builder &b, Operation *op) -> Value {
      if (isa<ViewLike>(op))
        return nullptr;
      for (OpOperand &operand : op->getOpOperands()) {
        auto weight = sourceOf(operand.get()).getDefiningOp<DequantizeOp>();
        if (!weight)
          continue;
        Operation *anew = b.clone(*weight.getOperation());
        anew->setLoc(op->getLoc());
        operand.set(b.replayViews(operand.get(), anew->getResult(0)));
      }
      return nullptr;
    });
  }
};

} // namespace
} // namespace memopt
