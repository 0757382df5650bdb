// A kernel that treats slots apart may run on all of them or only on those in
// use: what the others hold reaches no slot in use. A sum over slots is the
// same without the others, since memopt-pack-rows makes their terms zero.

#include "SlotFlow.h"

#include "TokenAxes.h"
#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"
#include "format/Packing.h"
#include "memopt/Dialect/Graph/Launches.h"

using namespace mlir;

namespace memopt {
namespace {

using namespace graph;

/// Thrown where slots cannot be followed.
struct Lost : std::exception {};

void expect(bool holds) {
  if (!holds)
    throw Lost();
}

bool isLeading(const Slots &slots, int64_t elements) {
  return slots.count * slots.inner == elements;
}

class Follower {
public:
  explicit Follower(SlotFlow &flow) : flow(flow) {}

  void followBlock(Block &block) {
    for (Operation &op : block) {
      current = &op;
      if (auto input = dyn_cast<InputOp>(op))
        followInput(input);
      else if (auto loop = dyn_cast<LoopOp>(op))
        followLoop(loop);
      else if (auto fused = dyn_cast<FusedOp>(op))
        followFused(fused);
      else if (auto pair = dyn_cast<ThinPairOp>(op))
        followPair(pair);
      else if (isa<SpillOp, FetchOp>(op))
        followCopy(&op);
      else if (isa<AttentionOp, AttentionGradOp>(op))
        followAttention(&op);
      else if (isa<LinearAttentionOp, LinearAttentionGradOp,
                   CausalConvolutionOp, CausalConvolutionGradOp,
                   CausalFilterGradOp, SelectiveScanOp, SelectiveScanGradOp>(
                   op))
        followScan(&op);
      else if (!isa<ViewLike, AwaitOp, NextOp>(op))
        followKernel(&op);
    }
  }

  Operation *current = nullptr;

private:
  void followInput(InputOp input) {
    const std::string_view name = input.getName();
    if (name == packing::kTokens || name == packing::kLabelled)
      roots[input] = {name == packing::kTokens ? graph::Counter::Tokens
                                               : graph::Counter::Labels,
                      shapeOf(input)[1]};
    if (roots.contains(input))
      capacity = shapeOf(input)[1];
  }

  /// Where a view has its root's slots.
  std::optional<Slots> find(Value view) {
    if (!roots.contains(sourceOf(view)))
      return std::nullopt;
    const Layout layout = layoutOf(view);
    const Slots stored = roots.lookup(layout.root);
    const int64_t end = stored.inner * stored.count;
    expect(layout.offset % end < stored.inner && layout.rankStep == 0);
    std::optional<Slots> seen;
    int64_t after = 1;
    for (const Factors factors = layout.flatten();
         const auto &[size, stride] : llvm::reverse(factors)) {
      if (stride < end && stride * (size - 1) >= stored.inner) {
        expect(!seen && stored.inner % stride == 0);
        seen = {stored.counter, stored.count, after * stored.inner / stride};
        if (stride * size % end != 0)
          seen->count = cutByLoop(view, stored, stride * size, layout.step);
      }
      after *= size;
    }
    expect(seen &&
           (seen->count < stored.count || layout.step % end < stored.inner));
    return seen;
  }

  /// The slots of a turn, if the view is its run of them.
  int64_t cutByLoop(Value view, const Slots &stored, int64_t span,
                    int64_t step) {
    auto loop = dyn_cast<LoopOp>(view.getParentBlock()->getParentOp());
    expect(loop && span == step && stored.count == capacity &&
           span * loop.getCount() == stored.count * stored.inner);
    const SlotFlow::Use use{{stored.counter, stored.count}, true};
    expect(flow.uses.try_emplace(loop, use).first->second.slots == use.slots);
    return stored.count / loop.getCount();
  }

  /// Says whether the kernel is shortened.
  bool note(Operation *op, const Slots &slots, bool isLeading,
            bool sums = false) {
    Launch launch = describeLaunch(cast<Kernel>(op));
    launch.slots = slots.count;
    launch.sums = sums;
    const bool isShortened = isLeading && kernels::canShorten(launch);
    flow.uses[op] = {slots, isShortened, sums};
    return isShortened;
  }

  void followCopy(Operation *op) {
    if (const std::optional<Slots> slots = find(op->getOperand(0))) {
      roots[op->getResult(0)] = *slots;
      note(op, *slots, isLeading(*slots, countOf(op->getResult(0))));
    }
  }

  /// One result has the slots, and the other sums over them.
  void followPair(ThinPairOp op) {
    const std::optional<Slots> slots = find(op.getMatrix());
    std::optional<Slots> thin = find(op.getByRow());
    expect(!find(op.getByColumn()) && slots.has_value() == thin.has_value());
    if (!slots || !thin)
      return;
    expect(slots->counter == thin->counter && slots->count == thin->count &&
           isLeading(*thin, countOf(op.getByRow())) &&
           note(op, *thin, isLeading(*slots, countOf(op.getMatrix())),
                /*sums=*/true));
    roots[op.getForRows()] = *thin;
  }

  /// It reads only the slots of rows, and has its statistics by head.
  void followAttention(Operation *op) {
    const Slots slots{graph::Counter::Tokens, capacity};
    for (const Value result : op->getResults())
      roots[result] = {
          slots.counter, capacity,
          rankOf(result) == 4 ? productOf(shapeOf(result).drop_front(2)) : 1};
    note(op, slots, true);
  }

  /// It stops after the last slot in use. States and the gradients of weights
  /// have no slots.
  void followScan(Operation *op) {
    const Slots slots{graph::Counter::Tokens, capacity};
    expect(shapeOf(op->getOperand(0))[1] == capacity && note(op, slots, true));
    const bool endsInState =
        !isa<CausalConvolutionOp, CausalConvolutionGradOp, SelectiveScanOp>(op);
    for (const Value result : op->getResults().drop_back(endsInState ? 1 : 0))
      if (rankOf(result) > 2)
        roots[result] = {slots.counter, capacity, countOf(result) / capacity};
  }

  void followFused(FusedOp op) {
    const int64_t columns = op.getColumns();
    std::optional<Slots> shared;
    for (const Value input : op.getInputs()) {
      std::optional<Slots> slots = find(input);
      if (!slots)
        continue;
      slots->inner *= op.isPerElement(input) ? 1 : columns;
      expect(shared.value_or(*slots) == *slots);
      shared = slots;
    }
    if (!shared)
      return;
    const bool isInRows = shared->inner % columns == 0;
    const bool isInColumns = columns % (shared->inner * shared->count) == 0;
    const bool isShortened = note(op, *shared,
                                  isLeading(*shared, op.getRows() * columns) &&
                                      (isInRows || op.getRows() == 1));
    for (RowReduceOp reduce : op.getOps<RowReduceOp>())
      expect(isInRows || (isShortened && reduce.getKind() == Reduction::Sum));
    for (const auto [result, scalar] : llvm::zip(
             op.getOutputs(), op.getBody()->getTerminator()->getOperands())) {
      if (scalar.getDefiningOp<ColumnSumOp>()) {
        expect(isInColumns || isShortened);
        if (isInColumns)
          roots[result] = *shared;
      } else if (op.isPerElement(result)) {
        roots[result] = *shared;
      } else if (isInRows) {
        roots[result] = {shared->counter, shared->count,
                         shared->inner / columns};
      }
    }
  }

  void followKernel(Operation *op) {
    SmallVector<std::pair<unsigned, Index>> indices;
    Slots shared;
    for (OpOperand &operand : op->getOpOperands()) {
      const Value value = operand.get();
      const std::optional<Slots> slots = find(value);
      // A batched gather takes only slots that are in use.
      if (auto gather = dyn_cast<GatherOp>(op);
          !slots ||
          (gather && gather.getBatched() && value == gather.getTable()))
        continue;
      const auto index = Index::locate(
          shapeOf(value), countOf(value) / slots->count / slots->inner,
          slots->count);
      expect(index && index->exists() &&
             (indices.empty() || (slots->counter == shared.counter &&
                                  slots->count == shared.count &&
                                  index->before == indices[0].second.before)));
      indices.emplace_back(operand.getOperandNumber(), index.value_or(Index()));
      shared = *slots;
    }
    if (indices.empty())
      return;
    const Index first = indices[0].second;
    // A product may add to a running sum, which leaves it no axis of its depth.
    auto product = dyn_cast<MatmulOp>(op);
    if (product && product.getBias() &&
        llvm::all_of(indices, [](const auto &each) {
          return each.first < 2 && each.second.axis == 1 - each.first;
        }))
      return expect(note(op, shared, first.before == 1, /*sums=*/true));
    const auto cut =
        findLoopAxis(op, first.before * first.size, [&](const LoopAxis &axis) {
          return llvm::all_of(indices, [&](const auto &each) {
            return axis.operands[each.first] == each.second.axis;
          });
        });
    if (!cut || op->getNumResults() != 1)
      throw Lost();
    const Value result = op->getResult(0);
    if (cut->results[0] == kWhole)
      return expect(note(op, shared, first.before == 1, /*sums=*/true));
    shared.inner = first.moveTo(cut->results[0]).countInner(shapeOf(result));
    roots[result] = shared;
    note(op, shared, isLeading(shared, countOf(result)));
  }

  void followLoop(LoopOp loop) {
    for (const auto [outer, argument] :
         llvm::zip(loop.getInputs(), loop.getBody()->getArguments()))
      if (const std::optional<Slots> slots = find(outer))
        roots[argument] = *slots;
    followBlock(*loop.getBody());
    current = loop;
    const bool cutsSlots = flow.uses.contains(loop);
    for (const auto [result, next] :
         llvm::zip(loop.getOutputs(),
                   loop.getBody()->getTerminator()->getOperands())) {
      std::optional<Slots> slots = find(next);
      // A turn that is left out adds nothing to a sum, and leaves a gap in a
      // stack.
      const bool isStack = result.getResultNumber() >= loop.getSums();
      if (isBatchLoop(loop))
        expect(!isStack && !slots);
      else if (cutsSlots)
        expect(isStack ? slots && slots->count < capacity &&
                             isLeading(*slots, countOf(next))
                       : !slots);
      if (slots)
        roots[result] = {slots->counter, capacity, slots->inner};
    }
    if (isBatchLoop(loop))
      flow.uses[loop] = {{graph::Counter::MicroBatches, loop.getCount()}, true};
  }

  SlotFlow &flow;
  /// The slots of a micro-batch.
  int64_t capacity = 0;
  DenseMap<Value, Slots> roots;
};

} // namespace

SlotFlow::SlotFlow(EntryOp entry) {
  if (!isPacked(entry))
    return;
  Follower follower(*this);
  try {
    follower.followBlock(*entry.getBody());
  } catch (const Lost &) {
    obstacle = follower.current;
    uses.clear();
  }
}

} // namespace memopt
