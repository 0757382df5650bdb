#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_DELAYASSIGNMENTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

void delayAssignments(EntryOp entry, const SymbolTable &symbols) {
  SmallVector<AssignOp> updates;
  for (AssignOp update : entry.getOps<AssignOp>())
    if (symbols.lookup<VariableOp>(update.getVariable()).getRole() ==
        VariableRole::Buffer)
      updates.push_back(update);

  // A view of a variable would change with that one's update, and a gather
  // would write the buffer where it stands.
  for (AssignOp update : updates)
    if (const Value value = update.getValue();
        isa<ReadOp, AllGatherOp>(sourceOf(value).getDefiningOp()))
      update.getValueMutable().assign(
          graph::Builder(update).copy(value, elementOf(value)));

  DenseMap<StringRef, Operation *> lastReaders;
  for (Operation &op : *entry.getBody())
    for (const Value operand : op.getOperands())
      if (auto read = sourceOf(operand).getDefiningOp<ReadOp>())
        lastReaders[read.getVariable()] = &op;
  for (AssignOp update : updates)
    if (Operation *reader = lastReaders.lookup(update.getVariable());
        reader && update->isBeforeInBlock(reader))
      update->moveAfter(reader);
}

struct DelayAssignments : impl::DelayAssignmentsBase<DelayAssignments> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    for (const EntryOp entry : getOperation().getOps<EntryOp>())
      delayAssignments(entry, symbols);
  }
};

} // namespace
} // namespace memopt
