#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "memopt/Analysis/Storage.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_HOISTUPDATES
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Whether running a kernel earlier takes no memory to speak of.
bool isWorthHoisting(Operation *kernel) {
  return isa<Kernel>(kernel) && kernel->getNumResults() > 0 &&
         !isa<LoopOp>(kernel) &&
         llvm::all_of(kernel->getResults(), [](Value result) {
           return countOf(result) == 1 || findAssignment(result);
         });
}

/// Sorts the ops by the last one of fixed place that each must follow.
void hoistUpdates(Block &block) {
  DenseMap<Operation *, size_t> ranks;
  DenseMap<StringRef, size_t> lastReaders;
  // A rounded copy of a weight can be made again only until the update.
  DenseMap<Value, StringRef> copiedVariables;
  const auto variableOf = [&](Value operand) {
    auto read = sourceOf(operand).getDefiningOp<ReadOp>();
    return read ? read.getVariable()
                : copiedVariables.lookup(sourceOf(operand));
  };
  auto ops = llvm::to_vector(llvm::make_pointer_range(block));
  for (const auto [position, op] : llvm::enumerate(ops)) {
    size_t rank =
        isa<ViewLike, ReadOp, IotaOp>(op) || isWorthHoisting(op) ? 0 : position;
    for (const Value operand : op->getOperands())
      rank = std::max(rank, ranks.lookup(operand.getDefiningOp()));
    for (const Value result : op->getResults())
      if (AssignOp assignment = findAssignment(result))
        rank = std::max(rank, lastReaders.lookup(assignment.getVariable()));
    ranks[op] = rank;
    if (!isa<Kernel>(op))
      continue;
    for (const Value operand : op->getOperands())
      if (const StringRef name = variableOf(operand); !name.empty())
        lastReaders[name] = std::max(lastReaders.lookup(name), rank);
    if (op->getNumOperands() == 1 && op->getNumResults() == 1 &&
        sourceOf(op->getOperand(0)).getDefiningOp<ReadOp>())
      copiedVariables[op->getResult(0)] = variableOf(op->getOperand(0));
  }
  llvm::stable_sort(ops, [&](Operation *lhs, Operation *rhs) {
    return ranks.lookup(lhs) < ranks.lookup(rhs);
  });
  for (Operation *op : ops)
    op->moveBefore(&block, block.end());
}

struct HoistUpdates : impl::HoistUpdatesBase<HoistUpdates> {
  void runOnOperation() override {
    for (EntryOp entry : getOperation().getOps<EntryOp>())
      hoistUpdates(*entry.getBody());
  }
};

} // namespace
} // namespace memopt
