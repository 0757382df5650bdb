#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SKIPUNREADROWS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// A run of the middle axis of a tensor seen as [outer, size, rest]. That means
/// the same under every shape, so it can pass a reshape that merges the axis.
struct Run {
  int64_t outer = 1;
  int64_t size = 1;
  int64_t start = 0;
  int64_t length = 1;

  bool operator==(const Run &) const = default;

  /// The axis that the middle one is a factor of.
  std::optional<int64_t> findAxis(ArrayRef<int64_t> shape) const {
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const int64_t before = productOf(shape.take_front(axis));
      if (outer % before == 0 && before * shape[axis] % (outer * size) == 0)
        return axis;
    }
    return std::nullopt;
  }

  Shape shrink(ArrayRef<int64_t> shape) const {
    Shape shrunk(shape);
    if (const std::optional<int64_t> axis = findAxis(shape))
      shrunk[*axis] /= size / length;
    return shrunk;
  }
};

std::optional<Run> runOf(SliceOp slice) {
  const ArrayRef<int64_t> shape = shapeOf(slice.getSource());
  const int64_t axis = slice.getAxis();
  const int64_t length = shapeOf(slice)[axis];
  if (length == shape[axis] || shape[axis] % length != 0)
    return std::nullopt;
  return Run{productOf(shape.take_front(axis)), shape[axis], slice.getStart(),
             length};
}

/// How an op gives a run of its result.
struct Cut {
  Run run;
  LoopAxis axis;
  /// Absent for an operand that is read whole.
  SmallVector<std::optional<Run>> operands;
};

/// Other passes know a layer by its whole weight, and bound an input of indices
/// by what reads all of it.
bool mustStayWhole(Value operand, int64_t axis) {
  const Layout layout = layoutOf(operand);
  const bool holdsIndices = !isFloat(operand) &&
                            !elementOf(operand).isInteger(1) &&
                            !layout.root.getDefiningOp<IotaOp>();
  return (holdsIndices || layout.root.getDefiningOp<ReadOp>()) &&
         layout.variesAlong(axis);
}

/// The gradient of such an op reaches every row, though its result does not.
bool usesBatchStatistics(Operation *op) {
  auto norm = dyn_cast<BatchNormOp>(op);
  return norm && norm.getOfBatch();
}

std::optional<Cut> findCut(Operation *op, const Run &run) {
  auto sliceable = dyn_cast_or_null<Sliceable>(op);
  if (!sliceable || op->getNumResults() != 1 || usesBatchStatistics(op))
    return std::nullopt;
  const ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  const std::optional<int64_t> along = run.findAxis(shape);
  if (!along)
    return std::nullopt;
  if (auto reshape = dyn_cast<ReshapeOp>(op)) {
    if (!run.findAxis(shapeOf(reshape.getSource())))
      return std::nullopt;
    return Cut{run, {}, {run}};
  }
  // An op that can run each position alone can run any choice of them.
  const auto axes = sliceable.getLoopAxes();
  const auto *axis = llvm::find_if(axes, [&](const LoopAxis &candidate) {
    return candidate.results[0] == *along && candidate.extent == shape[*along];
  });
  if (axis == axes.end())
    return std::nullopt;
  Cut cut{run, *axis, {}};
  for (const auto [operand, at] :
       llvm::zip(op->getOperands(), axis->operands)) {
    std::optional<Run> &needed = cut.operands.emplace_back();
    if (at == LoopAxis::kNone)
      continue;
    if (shapeOf(operand)[at] != axis->extent || mustStayWhole(operand, at))
      return std::nullopt;
    needed = run;
    needed->outer = run.outer / productOf(shape.take_front(*along)) *
                    productOf(shapeOf(operand).take_front(at));
  }
  return cut;
}

class RowSkipper {
public:
  void rewrite(Block &block) {
    for (Operation &op : llvm::reverse(block))
      if (const std::optional<Run> run = findReadRun(op))
        if (std::optional<Cut> cut = findCut(&op, *run))
          cuts[&op] = std::move(*cut);
    for (Operation &op : block) {
      graph::Builder b(&op);
      auto slice = dyn_cast<SliceOp>(op);
      if (const auto cut = cuts.find(&op); cut != cuts.end())
        parts[op.getResult(0)] = build(b, &op, cut->second);
      else if (slice && parts.contains(slice.getSource()) &&
               savesWork(slice.getSource()))
        slice.replaceAllUsesWith(parts.lookup(slice.getSource()));
    }
    eraseDeadOps(block);
  }

private:
  std::optional<Run> findReadRun(OpOperand &use) const {
    if (const auto cut = cuts.find(use.getOwner()); cut != cuts.end())
      return cut->second.operands[use.getOperandNumber()];
    auto slice = dyn_cast<SliceOp>(use.getOwner());
    return slice ? runOf(slice) : std::nullopt;
  }

  /// The one run that all users of an op's result read.
  std::optional<Run> findReadRun(Operation &op) const {
    if (op.getNumResults() != 1 || op.use_empty() || !isFloat(op.getResult(0)))
      return std::nullopt;
    const std::optional<Run> first = findReadRun(*op.use_begin());
    const auto readsIt = [&](OpOperand &use) {
      return findReadRun(use) == first;
    };
    return llvm::all_of(op.getUses(), readsIt) ? first : std::nullopt;
  }

  bool savesWork(Value value) const { return parts.contains(sourceOf(value)); }

  Value build(graph::Builder &b, Operation *op, const Cut &cut) const {
    SmallVector<Value> operands;
    for (const auto &[whole, run] : llvm::zip(op->getOperands(), cut.operands))
      operands.push_back(run ? select(b, whole, *run) : whole);
    if (isa<ReshapeOp>(op))
      return b.reshape(operands[0], cut.run.shrink(shapeOf(op->getResult(0))));
    return cast<Sliceable>(op)
        .buildSlice(b, cut.axis, cut.run.size / cut.run.length, operands)
        ->getResult(0);
  }

  Value select(graph::Builder &b, Value whole, const Run &run) const {
    if (parts.contains(whole) && cuts.at(whole.getDefiningOp()).run == run)
      return parts.at(whole);
    // The gradient of a broadcast's slice would be padded to the whole.
    if (auto view = whole.getDefiningOp<ViewLike>())
      if (const std::optional<Cut> cut = findCut(view, run))
        return build(b, view, *cut);
    const ArrayRef<int64_t> shape = shapeOf(whole);
    const Shape shrunk = run.shrink(shape);
    const int64_t axis =
        std::ranges::mismatch(shape, shrunk).in1 - shape.begin();
    const int64_t before = run.outer / productOf(shape.take_front(axis));
    Shape split(shape);
    split[axis] /= before * run.size;
    split.insert(split.begin() + axis, {before, run.size});
    return b.reshape(
        b.slice(b.reshape(whole, split), axis + 1, run.start, run.length),
        shrunk);
  }

  DenseMap<Operation *, Cut> cuts;
  /// Of each op that is cut, the run that its users read.
  DenseMap<Value, Value> parts;
};

struct SkipUnreadRows : impl::SkipUnreadRowsBase<SkipUnreadRows> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation()))
      RowSkipper().rewrite(*block);
  }
};

} // namespace
} // namespace memopt
