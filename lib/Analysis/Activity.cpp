#include "memopt/Analysis/Activity.h"

using namespace mlir;

namespace memopt {

static DenseSet<Value>
findDependents(graph::EntryOp entry,
               function_ref<bool(graph::VariableOp)> isSource,
               function_ref<bool(Value)> takesOn) {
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
      if (isActive && takesOn(result))
        active.insert(result);
  }
  return active;
}

DenseSet<Value> findActiveValues(graph::EntryOp entry) {
  return findDependents(
      entry,
      [](graph::VariableOp variable) {
        return variable.getRole() == graph::VariableRole::Trained;
      },
      [](Value value) {
        auto map = value.getDefiningOp<graph::MapOp>();
        return isFloat(value) &&
               (!map || map.getFunction() != graph::Function::StopGradient);
      });
}

DenseSet<Value> findLearnedValues(graph::EntryOp entry) {
  return findDependents(
      entry, [](graph::VariableOp variable) { return variable.isParameter(); },
      [](Value) { return true; });
}

} // namespace memopt
