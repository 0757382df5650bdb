#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "format/Program.h"
#include "memopt/Autodiff/Differentiate.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_DIFFERENTIATELOSS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Small gradients underflow in f16, so there the loss is scaled up first.
Value buildSeed(graph::Builder &b, EntryOp entry) {
  const bool usesHalf = llvm::any_of(*entry.getBody(), [](Operation &op) {
    return op.getNumResults() > 0 && elementOf(op.getResult(0)).isF16();
  });
  if (!usesHalf)
    return b.splat(1, {}, b.getF32Type());
  VariableOp scale = b.control(control::kLossScale, b.getF32Type());
  scale.setInitial(65536);
  return b.read(scale);
}

struct DifferentiateLoss : impl::DifferentiateLossBase<DifferentiateLoss> {
  void runOnOperation() override {
    EntryOp entry = getTrainingEntry(getOperation());
    if (!entry)
      return signalPassFailure();
    graph::Builder b(OpBuilder::atBlockEnd(entry.getBody()), entry.getLoc());
    // Every rank has the loss, and their gradients are added.
    const Value seed = b.div(buildSeed(b, entry), ranksOf(entry));
    const std::optional<Gradients> gradients =
        differentiate(entry, findFirstOutput(entry).getValue(), seed);
    if (!gradients)
      return signalPassFailure();
    if (gradients->empty()) {
      emitError(UnknownLoc::get(&getContext()),
                "the loss depends on no trained parameter; check --train and "
                "--freeze, and that the export kept the weights");
      return signalPassFailure();
    }
    for (VariableOp variable : getOperation().getOps<VariableOp>()) {
      if (const Value gradient = gradients->lookup(variable.getSymNameAttr()))
        b.make<GradientOp>(variable.getSymName(), gradient);
      else if (variable.getRole() == VariableRole::Trained)
        variable.setRole(VariableRole::Frozen);
    }
    eraseCustomGradients(entry);
    eraseDeadOps(*entry.getBody());
  }
};

} // namespace
} // namespace memopt
