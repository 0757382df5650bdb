#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_PRUNEGRADIENTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Marks what the outputs and the trained parameters need. State that only
/// feeds itself, as a frozen weight's moments do, stays unmarked.
class Liveness {
public:
  explicit Liveness(ModuleOp module) {
    const SymbolTable symbols(module);
    const auto roleOf = [&](StringRef name) {
      return symbols.lookup<VariableOp>(name).getRole();
    };
    for (EntryOp entry : module.getOps<EntryOp>()) {
      for (Operation &op : *entry.getBody()) {
        if (auto gradient = dyn_cast<GradientOp>(op)) {
          if (roleOf(gradient.getVariable()) == VariableRole::Trained)
            live.insert(gradient);
        } else if (auto assignment = dyn_cast<AssignOp>(op)) {
          if (roleOf(assignment.getVariable()) == VariableRole::Optimizer)
            stateUpdates[assignment.getVariable()].push_back(assignment);
          else if (roleOf(assignment.getVariable()) != VariableRole::Frozen)
            live.insert(assignment);
        } else if (!isMemoryEffectFree(&op)) {
          live.insert(&op);
        }
      }
    }
    for (size_t index = 0; index < live.size(); ++index) {
      Operation *op = live[index];
      for (const Value operand : op->getOperands())
        live.insert(operand.getDefiningOp());
      op->walk([&](ReadOp read) {
        if (readVariables.insert(read.getVariable()).second)
          live.insert_range(stateUpdates.lookup(read.getVariable()));
      });
    }
  }

  llvm::SetVector<Operation *> live;
  DenseSet<StringRef> readVariables;

private:
  DenseMap<StringRef, SmallVector<Operation *, 1>> stateUpdates;
};

struct PruneGradients : impl::PruneGradientsBase<PruneGradients> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Liveness liveness(module);
    for (EntryOp entry : module.getOps<EntryOp>())
      for (Operation &op :
           llvm::make_early_inc_range(llvm::reverse(*entry.getBody())))
        if (!liveness.live.contains(&op))
          op.erase();
    for (VariableOp variable :
         llvm::make_early_inc_range(module.getOps<VariableOp>()))
      if (variable.getRole() == VariableRole::Optimizer &&
          !liveness.readVariables.contains(variable.getSymName()))
        variable.erase();
  }
};

} // namespace
} // namespace memopt
