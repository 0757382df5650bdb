#include "memopt/Analysis/Activity.h"

using namespace mlir;

namespace memopt {

static DenseSet<Value>
findDependents(graph::EntryOp entry,
               function_ref<bool(graph::VariableOp)> isSource) {
  const SymbolTable symbols(entry->getParentOp());
  DenseSet<Value> active;
  for (Operation &op : *entry.getBody()) {
    auto read = dyn_cast<graph::ReadOp>(op);
    const bool isActive =
        read ? isSource(symbols.lookup<graph::VariableOp>(read.getVariable()))
             : llvm::any_of(op.getOperands(), [&](Value operand) {
                 return active.contains(operand);
               });
    for (const Value result : op.getResults())
      if (isActive && isFloat(result))
        active.insert(result);
  }
  return active;
}

DenseSet<Value> findActiveValues(graph::EntryOp entry) {
  return findDependents(entry, [](graph::VariableOp variable) {
    return variable.getRole() == graph::VariableRole::Trained;
  });
}

DenseSet<Value> findLearnedValues(graph::EntryOp entry) {
  return findDependents(
      entry, [](graph::VariableOp variable) { return variable.isParameter(); });
}

} // namespace memopt
