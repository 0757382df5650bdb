#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "format/Program.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_KEEPROUNDEDWEIGHTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

ReadOp matchRounding(Operation *op) {
  if (!isa<MapOp>(op) || !isFloat(op->getResult(0)) ||
      typeOf(op->getResult(0)).getElementTypeBitWidth() != 16)
    return nullptr;
  const ValueRange wide = matchMap(op->getResult(0), Function::Copy);
  return wide.empty() ? nullptr : wide[0].getDefiningOp<ReadOp>();
}

struct KeepRoundedWeights : impl::KeepRoundedWeightsBase<KeepRoundedWeights> {
  void runOnOperation() override {
    const EntryOp entry = getTrainingEntry(getOperation());
    if (!entry)
      return signalPassFailure();
    const SymbolTable symbols(getOperation());
    DenseMap<StringRef, VariableOp> copies;
    for (Operation &op : *EntryOp(entry).getBody()) {
      ReadOp read = matchRounding(&op);
      if (read && !copies.contains(read.getVariable()) &&
          symbols.lookup<VariableOp>(read.getVariable()).getRole() ==
              VariableRole::Trained)
        copies[read.getVariable()] = graph::Builder(&op).addVariable(
            nameRoundedCopy(read.getVariable()), VariableRole::Rounded,
            cast<RankedTensorType>(typeOf(op.getResult(0))));
    }
    rewriteEach(getOperation(), [&](graph::Builder &b, Operation *op) -> Value {
      ReadOp read = matchRounding(op);
      VariableOp copy = read ? copies.lookup(read.getVariable()) : nullptr;
      return copy && copy.getType() == op->getResult(0).getType() ? b.read(copy)
                                                                  : nullptr;
    });
  }
};

} // namespace
} // namespace memopt
