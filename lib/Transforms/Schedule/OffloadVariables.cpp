#include "memopt/Transforms/Passes.h"

#include "Offloadable.h"
#include "Transforms/Rewriting.h"
#include "memopt/Analysis/Storage.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_OFFLOADVARIABLES
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

void addCopies(Kernel kernel, const DenseSet<StringRef> &moved) {
  graph::Builder b(kernel);
  DenseMap<StringRef, Value> fetched;
  for (OpOperand &operand : kernel->getOpOperands()) {
    auto read = outerSourceOf(operand.get()).getDefiningOp<ReadOp>();
    if (!read || !moved.contains(read.getVariable()) || isa<LoopOp>(kernel))
      continue;
    if (auto lookup = dyn_cast<Lookup>(*kernel)) {
      lookup.readFromHost();
      continue;
    }
    Value &copy = fetched[read.getVariable()];
    copy = copy ? copy : b.make<FetchOp>(read.getType(), read);
    operand.set(b.replayViews(operand.get(), copy));
  }
  b.setInsertionPointAfter(kernel);
  for (const Value result : kernel->getResults())
    if (AssignOp assignment = findAssignment(result);
        assignment && moved.contains(assignment.getVariable()))
      assignment.getValueMutable().assign(
          b.make<SpillOp>(result.getType(), result));
}

struct OffloadVariables : impl::OffloadVariablesBase<OffloadVariables> {
  using Base::Base;

  void runOnOperation() override {
    Offloadable candidates(getOperation());
    DenseSet<StringRef> moved;
    int64_t room = bytes;
    for (VariableOp variable :
         llvm::concat<VariableOp>(candidates.tables, candidates.updated)) {
      if (sumBytes(variable) > room)
        continue;
      room -= sumBytes(variable);
      variable.setOnHost(true);
      moved.insert(variable.getSymName());
    }
    for (Block *block : blocksOf(getOperation())) {
      for (const Kernel kernel : llvm::to_vector(block->getOps<Kernel>()))
        addCopies(kernel, moved);
      eraseDeadOps(*block);
    }
  }
};

} // namespace
} // namespace memopt
