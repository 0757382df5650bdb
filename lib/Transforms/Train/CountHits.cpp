#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "format/Program.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_COUNTHITS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Whether each label is the first class with the highest logit.
Value markHits(graph::Builder &b, CrossEntropyOp loss) {
  const Value logits = loss.getLogits();
  const Value isBest = b.eq(logits, b.reduceRows(Reduction::Max, logits));
  const Value classes = b.positions(shapeOf(logits), rankOf(logits) - 1);
  const Value best = b.reduceRows(
      Reduction::Min, b.select(isBest, classes, shapeOf(logits).back()));
  return b.eq(b.reshape(best, shapeOf(loss)), loss.getLabels());
}

struct CountHits : impl::CountHitsBase<CountHits> {
  void runOnOperation() override {
    auto entry = getOperation().lookupSymbol<EntryOp>(entries::kEvaluate);
    if (!entry || !llvm::hasSingleElement(entry.getOps<CrossEntropyOp>()))
      return;
    CrossEntropyOp loss = *entry.getOps<CrossEntropyOp>().begin();
    graph::Builder b(loss);
    b.setInsertionPointAfter(loss);
    const Value isScored = b.ne(loss.getLabels(), loss.getIgnored());
    const Value isHit = b.map(Function::And, {markHits(b, loss), isScored});
    const auto count = [&](Value marks) {
      return b.sumAll(b.cast(marks, b.getF32Type()));
    };
    const std::array counts = {std::pair(entries::kHits, count(isHit)),
                               std::pair(entries::kScored, count(isScored))};
    b.setInsertionPointToEnd(entry.getBody());
    for (const auto &[name, own] : counts)
      b.make<OutputOp>(name, b.countRanks() > 1 ? b.sumOverRanks(own) : own);
  }
};

} // namespace
} // namespace memopt
