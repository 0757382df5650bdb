#include "CustomGradients.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace memopt {

using namespace graph;

CustomGradients::CustomGradients(EntryOp entry) {
  if (entry.getOps<CustomGradientOp>().empty())
    return;
  for (Operation &op : llvm::reverse(*entry.getBody())) {
    if (isa<OutputOp, AssignOp, TapOp>(op) || op.getNumOperands() == 0)
      forward.insert(&op);
    if (forward.contains(&op))
      for (const Value operand : op.getOperands())
        forward.insert(operand.getDefiningOp());
  }
}

void CustomGradients::pass(graph::Builder &b, TapOp tap, Value cotangent,
                           Cotangents &out) {
  // Each rank has a term of it, and the rule need not be linear.
  if (cotangent)
    cotangent = b.cast(cotangent, b.getF32Type());
  if (cotangent && b.countRanks() > 1)
    cotangent = b.sumOverRanks(cotangent);
  cotangents[tap] = cotangent;

  SetVector<CustomGradientOp> rules;
  for (Operation *user : tap->getUsers())
    if (auto rule = dyn_cast<CustomGradientOp>(user);
        rule && llvm::is_contained(rule.getTaps(), tap.getResult()))
      rules.insert(rule);
  for (CustomGradientOp rule : rules)
    if (llvm::all_of(rule.getTaps(),
                     [&](Value each) { return cotangents.contains(each); }) &&
        llvm::any_of(rule.getTaps(),
                     [&](Value each) { return cotangents.lookup(each); }))
      out.add(rule.getSource(), [&] {
        return b.div(rebuild(b, rule.getGradient()), b.countRanks());
      });
}

Value CustomGradients::rebuild(graph::Builder &b, Value gradient) {
  SetVector<Operation *> needed;
  const auto need = [&](Value value) {
    if (!forward.contains(value.getDefiningOp()) && !rebuilt.contains(value))
      needed.insert(value.getDefiningOp());
  };
  need(gradient);
  for (size_t next = 0; next < needed.size(); ++next)
    llvm::for_each(needed[next]->getOperands(), need);
  SmallVector<Operation *> ops(needed.getArrayRef());
  llvm::sort(ops, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  for (Operation *op : ops) {
    auto standIn = dyn_cast<CotangentOp>(op);
    if (!standIn)
      b.clone(*op, rebuilt);
    else if (const Value known = cotangents.lookup(standIn.getTap()))
      rebuilt.map(standIn.getResult(), known);
    else
      rebuilt.map(standIn.getResult(),
                  b.splat(0, shapeOf(standIn), b.getF32Type()));
  }
  return rebuilt.lookupOrDefault(gradient);
}

} // namespace memopt
