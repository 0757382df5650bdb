#include "Offloadable.h"

#include "Transforms/Rewriting.h"
#include "memopt/Analysis/Storage.h"

using namespace mlir;

namespace memopt {

using namespace graph;

/// A smaller variable saves little more than its copies take in a CUDA graph.
constexpr int64_t kSmallestVariable = int64_t{64} << 10;

static bool assigns(Operation *kernel, StringRef variable) {
  return llvm::any_of(kernel->getResults(), [&](Value result) {
    AssignOp assignment = findAssignment(result);
    return assignment && assignment.getVariable() == variable;
  });
}

Offloadable::Offloadable(ModuleOp module) {
  DenseSet<StringRef> lookedUp;
  DenseSet<StringRef> readWhole;
  for (Block *block : blocksOf(module)) {
    for (Kernel kernel : block->getOps<Kernel>()) {
      for (OpOperand &operand : kernel->getOpOperands()) {
        auto read = outerSourceOf(operand.get()).getDefiningOp<ReadOp>();
        if (!read || isa<LoopOp>(kernel) || assigns(kernel, read.getVariable()))
          continue;
        auto lookup = dyn_cast<Lookup>(*kernel);
        const bool isLookup =
            lookup && lookup.looksUp(operand.getOperandNumber());
        (isLookup ? lookedUp : readWhole).insert(read.getVariable());
      }
    }
  }
  std::vector<VariableOp> trainedTables;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    const StringRef name = variable.getSymName();
    if (variable.getOnHost() ||
        bytesOf(variable.getType()) < kSmallestVariable ||
        readWhole.contains(name))
      continue;
    if (variable.getRole() == VariableRole::Optimizer)
      updated.push_back(variable);
    else if (lookedUp.contains(name))
      (variable.getRole() == VariableRole::Trained ? trainedTables : tables)
          .push_back(variable);
  }
  llvm::append_range(updated, trainedTables);
}

int64_t sumBytes(ArrayRef<VariableOp> variables) {
  int64_t bytes = 0;
  for (VariableOp variable : variables)
    bytes += alignSize(bytesOf(variable.getType()));
  return bytes;
}

} // namespace memopt
