#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SPLITRECURRENCES
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// No loop holds the parts, so that each one's reserve has a life of its own.
void split(RecurrenceOp op, int64_t most) {
  const LoopAxis batch = op.getLoopAxes().front();
  int64_t parts = most;
  while (batch.extent % parts != 0)
    --parts;
  if (parts == 1)
    return;
  const int64_t rows = batch.extent / parts;
  graph::Builder b(op);
  SmallVector<Operation *> slices;
  for (int64_t part = 0; part < parts; ++part) {
    SmallVector<Value> operands;
    for (const auto [operand, cut] :
         llvm::zip(op.getOperands(), batch.operands))
      operands.push_back(cut == LoopAxis::kNone
                             ? operand
                             : b.slice(operand, cut, part * rows, rows));
    slices.push_back(op.buildSlice(b, batch, parts, operands));
  }
  for (OpResult result : op->getResults()) {
    const unsigned index = result.getResultNumber();
    const auto pieces =
        llvm::map_to_vector(slices, [&](Operation *slice) -> Value {
          return slice->getResult(index);
        });
    result.replaceAllUsesWith(b.concat(pieces, batch.results[index]));
  }
}

struct SplitRecurrences : impl::SplitRecurrencesBase<SplitRecurrences> {
  using Base::Base;

  void runOnOperation() override {
    if (parts <= 1)
      return;
    rewriteEach(getOperation(), [&](graph::Builder &, Operation *op) {
      if (auto recurrence = dyn_cast<RecurrenceOp>(op))
        split(recurrence, parts);
      return Value();
    });
  }
};

} // namespace
} // namespace memopt
