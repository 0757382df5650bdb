#include "memopt/Transforms/Passes.h"

#include "FusedBuilder.h"
#include "FusionGroups.h"
#include "Transforms/Rewriting.h"
#include "base/Error.h"
#include "memopt/Dialect/Graph/Functions.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_FUSEREGIONS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Enough parts to fill a GPU, each with enough rows that the partial sums cost
/// little beside the kernel's own traffic.
int64_t chooseParts(const FusionGroup &group) {
  if (!group.sumsColumns || group.rows <= 64)
    return 1;
  // The positions of images are many and narrow, so each part loads little at
  // once.
  const int64_t most = std::clamp<int64_t>((1 << 20) / group.columns, 1,
                                           group.rows > 1 << 16 ? 1024 : 512);
  return ceilDiv(group.rows, std::max<int64_t>(8, ceilDiv(group.rows, most)));
}

/// Turns ops on tensors into ops on scalars.
class BodyBuilder : public FusedBuilder {
public:
  using FusedBuilder::FusedBuilder;

  Value scalarOf(Value operand) {
    if (const std::optional<Number> number = splatOf(operand))
      return buildScalarConstant(b, b.getUnknownLoc(), *number,
                                 elementOf(operand));
    const Layout layout = layoutOf(operand);
    if (const Value scalar = scalars.lookup(layout.root))
      return scalar;
    // Read once per row, a value can be overwritten by its next one.
    if (rows > 1 && columns > 1 && countOf(layout.root) == rows &&
        layout.offsetDivisor() == 0 &&
        layout.flatten() == Factors{{rows, 1}, {columns, 0}})
      return scalarOf(layout.root);
    return argumentFor(operand);
  }

  Value sumColumns(Value operand) {
    return ColumnSumOp::create(b, b.getUnknownLoc(), b.getF32Type(),
                               scalarOf(operand));
  }

  void addMember(Operation *op) {
    Value scalar;
    if (auto map = dyn_cast<MapOp>(op)) {
      scalar = map.buildScalar(
          b, llvm::map_to_vector(map.getInputs(),
                                 [&](Value input) { return scalarOf(input); }));
    } else if (isColumnSum(op)) {
      scalar = sumColumns(op->getOperand(0));
    } else {
      const Value input = op->getOperand(0);
      const Type type = isFloat(input) ? Type(b.getF32Type()) : b.getI64Type();
      scalar = RowReduceOp::create(b, b.getUnknownLoc(), type,
                                   cast<ReduceOp>(op).getKind(),
                                   convertScalar(b, scalarOf(input), type));
      scalar = convertScalar(b, scalar, elementOf(op->getResult(0)));
    }
    scalars[op->getResult(0)] = scalar;
  }

private:
  DenseMap<Value, Value> scalars;
};

void fuse(const FusionGroup &group) {
  graph::Builder b(group.members.back());
  const int64_t parts = chooseParts(group);
  const auto isPartial = [&](Value result) {
    return parts > 1 && isColumnSum(result.getDefiningOp());
  };
  BodyBuilder main(b.getContext(), group.rows, group.columns);
  for (Operation *member : group.members)
    main.addMember(member);
  for (const Value result : group.results)
    main.addResult(main.scalarOf(result),
                   isPartial(result)
                       ? typeOf(result).clone({parts, group.columns})
                       : result.getType());
  FusedOp fused = main.finish(b, parts);

  // A second kernel adds up the parts.
  BodyBuilder total(b.getContext(), parts, group.columns);
  SmallVector<Value> summed;
  for (auto [result, output] : llvm::zip(group.results, fused.getOutputs())) {
    if (isPartial(result)) {
      total.addResult(total.sumColumns(output), result.getType());
      summed.push_back(result);
    } else {
      Value(result).replaceAllUsesWith(output);
    }
  }
  if (!summed.empty())
    for (auto [result, output] :
         llvm::zip(summed, total.finish(b, 1).getOutputs()))
      result.replaceAllUsesWith(output);
}

LogicalResult checkFusible(Block &block) {
  for (Operation &op : block) {
    auto reduce = dyn_cast<ReduceOp>(op);
    auto map = dyn_cast<MapOp>(op);
    if ((reduce &&
         (rankOf(reduce) != 2 || reduce.reduces(0) == reduce.reduces(1))) ||
        (map && ruleOf(map.getFunction()).expand) ||
        (isa<ViewLike>(op) &&
         layoutOf(op.getResult(0)).root == op.getResult(0)))
      return op.emitOpError(
          "cannot be fused; run memopt-decompose-composites and "
          "memopt-resolve-layouts first");
  }
  return success();
}

struct FuseRegions : impl::FuseRegionsBase<FuseRegions> {
  void runOnOperation() override {
    for (Block *body : blocksOf(getOperation())) {
      Block &block = *body;
      eraseDeadOps(block);
      if (failed(checkFusible(block)))
        return signalPassFailure();
      for (const FusionGroup &group : findFusionGroups(block))
        fuse(group);
      // Members go first, since a dead view may stand before its last reader.
      for (Operation &op : block)
        if (isa<MapOp, ReduceOp>(op))
          op.setOperands({});
      restoreOrder(block);
      eraseDeadOps(block);
    }
  }
};

} // namespace
} // namespace memopt
