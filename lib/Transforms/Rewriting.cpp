#include "Rewriting.h"

#include "format/Packing.h"
#include "memopt/Support/Module.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace memopt {

using namespace graph;

static void addBlocks(Block *block, SmallVector<Block *> &blocks) {
  for (LoopOp loop : block->getOps<LoopOp>())
    addBlocks(loop.getBody(), blocks);
  blocks.push_back(block);
}

SmallVector<Block *> blocksOf(ModuleOp module) {
  SmallVector<Block *> blocks;
  for (EntryOp entry : module.getOps<EntryOp>())
    addBlocks(entry.getBody(), blocks);
  return blocks;
}

Value outerSourceOf(Value value) {
  value = sourceOf(value);
  const auto argument = dyn_cast<BlockArgument>(value);
  Operation *loop = argument ? argument.getOwner()->getParentOp() : nullptr;
  return loop && argument.getArgNumber() < loop->getNumOperands()
             ? outerSourceOf(loop->getOperand(argument.getArgNumber()))
             : value;
}

void rewriteEach(ModuleOp module,
                 function_ref<Value(graph::Builder &, Operation *)> rewrite) {
  for (Block *block : blocksOf(module)) {
    for (Operation &op : *block) {
      graph::Builder b(&op);
      if (const Value replacement = rewrite(b, &op);
          replacement && replacement != op.getResult(0))
        op.getResult(0).replaceAllUsesWith(replacement);
    }
    eraseDeadOps(*block);
  }
}

bool isBatchLoop(Operation *op) {
  auto loop = dyn_cast_or_null<graph::LoopOp>(op);
  return loop && loop.getOver() == graph::LoopKind::Batch;
}

bool isPacked(EntryOp entry) {
  return llvm::any_of(entry.getOps<InputOp>(), [](InputOp input) {
    return packing::isLayoutInput(input.getName());
  });
}

bool isDivided(InputOp input) {
  return packing::isLayoutInput(input.getName()) ||
         (rankOf(input) > 0 && !isPacked(input->getParentOfType<EntryOp>()));
}

void mergeEqualOps(ModuleOp module) {
  IRRewriter rewriter(module.getContext());
  DominanceInfo dominance(module);
  eliminateCommonSubExpressions(rewriter, dominance, module);
}

bool readAlike(const Layout &lhs, const Layout &rhs) {
  return lhs.root == rhs.root && lhs.offset == rhs.offset &&
         lhs.step == rhs.step && lhs.rankStep == rhs.rankStep &&
         lhs.flatten() == rhs.flatten();
}

bool areAlike(Value lhs, Value rhs) {
  return lhs.getType() == rhs.getType() &&
         readAlike(layoutOf(lhs), layoutOf(rhs));
}

void restoreOrder(Block &block) {
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
    if (isa<OutputOp, AssignOp>(op))
      op->moveBefore(&block, block.end());
    else if (isa<ViewLike>(op) && op->getOperand(0).getDefiningOp())
      op->moveAfter(op->getOperand(0).getDefiningOp());
    else if (isa<ViewLike>(op))
      op->moveBefore(&block, block.begin());
  }
}

ValueRange matchMap(Value value, Function function) {
  auto map = value.getDefiningOp<MapOp>();
  return map && map.getFunction() == function ? ValueRange(map.getInputs())
                                              : ValueRange();
}

SmallVector<Value> matchMapUnderViews(graph::Builder &b, Value value,
                                      Function function) {
  return llvm::map_to_vector(
      matchMap(sourceOf(value), function),
      [&](Value operand) { return b.replayViews(value, operand); });
}

Value matchEitherWay(Value value, Function function,
                     function_ref<Value(Value, Value)> match) {
  const ValueRange operands = matchMap(value, function);
  if (operands.empty())
    return nullptr;
  const Value matched = match(operands[0], operands[1]);
  return matched ? matched : match(operands[1], operands[0]);
}

Value matchPerColumn(Value value, int64_t columns) {
  const Layout layout = layoutOf(value);
  const Factors expected =
      mergeFactors({{countOf(value) / columns, 0}, {columns, 1}});
  return countOf(layout.root) == columns && layout.flatten() == expected
             ? layout.root
             : nullptr;
}

Value unspread(Value value) {
  if (rankOf(value) == 0)
    return nullptr;
  const Layout layout = layoutOf(value);
  const int64_t columns = shapeOf(value).back();
  const int64_t rows = countOf(value) / columns;
  return countOf(layout.root) == rows &&
                 layout.flatten() == mergeFactors({{rows, 1}, {columns, 0}})
             ? layout.root
             : nullptr;
}

Value narrow(graph::Builder &b, Value value, ArrayRef<int64_t> axes) {
  for (const int64_t axis : axes)
    value = b.slice(value, axis, 0, 1);
  return value;
}

Shape findRepeatedAxes(ValueRange values) {
  const auto layouts = llvm::map_to_vector<3>(values, layoutOf);
  Shape axes;
  for (int64_t axis = 0; axis < rankOf(values[0]); ++axis)
    if (shapeOf(values[0])[axis] > 1 &&
        llvm::none_of(layouts, [&](const Layout &layout) {
          return layout.variesAlong(axis);
        }))
      axes.push_back(axis);
  return axes;
}

void sortByProducer(MutableArrayRef<GradientOp> gradients) {
  llvm::stable_sort(gradients, [](GradientOp lhs, GradientOp rhs) {
    return sourceOf(lhs.getValue())
        .getDefiningOp()
        ->isBeforeInBlock(sourceOf(rhs.getValue()).getDefiningOp());
  });
}

int64_t findBatchRows(Operation *moduleOrEntry) {
  SmallVector<int64_t> rows;
  moduleOrEntry->walk([&](InputOp input) {
    if (rankOf(input) > 0 && !packing::isLayoutInput(input.getName()))
      rows.push_back(shapeOf(input)[0]);
  });
  return !rows.empty() && llvm::all_equal(rows) ? rows[0] : 0;
}

int64_t findRowLength(ModuleOp module) {
  SmallVector<int64_t> lengths;
  module.walk([&](InputOp input) {
    if (rankOf(input) > 1 && !isFloat(input) &&
        !packing::isLayoutInput(input.getName()))
      lengths.push_back(shapeOf(input)[1]);
  });
  return !lengths.empty() && llvm::all_equal(lengths) ? lengths[0] : 0;
}

bool hasGradients(EntryOp entry) { return !entry.getOps<GradientOp>().empty(); }

DenseSet<Operation *> findForwardOps(EntryOp entry) {
  DenseSet<Operation *> forward;
  for (Operation &op : llvm::reverse(*entry.getBody())) {
    if (isa<OutputOp, AssignOp>(op))
      forward.insert(&op);
    if (forward.contains(&op))
      for (const Value operand : op.getOperands())
        forward.insert(operand.getDefiningOp());
  }
  return forward;
}

bool isFromStableHlo(Operation *op) {
  return getInteger(op->getParentOfType<ModuleOp>(), attributes::kStableHlo) !=
         0;
}

OutputOp findFirstOutput(EntryOp entry) {
  const auto outputs = entry.getOps<OutputOp>();
  return outputs.empty() ? nullptr : *outputs.begin();
}

EntryOp getImportedEntry(ModuleOp module) {
  const auto entries = module.getOps<EntryOp>();
  if (llvm::hasSingleElement(entries) && findFirstOutput(*entries.begin()))
    return *entries.begin();
  emitError(module.getLoc(), "expected an imported model, which has one "
                             "graph.entry with an output");
  return nullptr;
}

EntryOp getTrainingEntry(ModuleOp module) {
  auto entry = module.lookupSymbol<EntryOp>(entries::kTrain);
  if (entry && findFirstOutput(entry) &&
      rankOf(findFirstOutput(entry).getValue()) == 0)
    return entry;
  emitError(module.getLoc(),
            "expected an entry 'train' with a scalar loss; run "
            "memopt-derive-entries first");
  return nullptr;
}

} // namespace memopt
