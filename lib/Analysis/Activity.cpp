#include "memopt/Analysis/Activity.h"

using namespace mlir;

namespace memopt {

DenseSet<Value> findActiveValues(graph::EntryOp entry) {
  const SymbolTable symbols(entry->getParentOp());
  DenseSet<Value> active;
  for (Operation &op : *entry.getBody()) {
    auto read = dyn_cast<graph::ReadOp>(op);
    const bool isActive =
        read
            ? symbols.lookup<graph::VariableOp>(read.getVariable()).getRole() ==
                  graph::VariableRole::Trained
            : llvm::any_of(op.getOperands(), [&](Value operand) {
                return active.contains(operand);
              });
    for (const Value result : op.getResults())
      if (isActive && isFloat(result))
        active.insert(result);
  }
  return active;
}

} // namespace memopt
