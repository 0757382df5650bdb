#include "memopt/Transforms/Passes.h"

#include "Transforms/Logits.h"
#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"

#include "mlir/Analysis/TopologicalSortUtils.h"

#include <map>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_CHUNKLOGITS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Follows the rows of logits forward, through the loss and its gradient, until
/// they give something small.
class LogitChunker {
public:
  LogitChunker(Operation *reader, int64_t most) : block(*reader->getBlock()) {
    const Value logits = reader->getOperand(0);
    findProducts(logits, countOf(sourceOf(logits)), products);
    if (products.empty())
      return;
    rows = shapeOf(products[0]->getResult(0))[0];
    chunking.parts = countChunks(rows, most);
    chunking.over = LoopKind::Logits;
    chunking.largeCount = countOf(products[0]->getResult(0));
    if (auto output = dyn_cast<OutputOp>(reader))
      prepareStream(output);
  }

  /// Says whether it made a loop.
  bool run() {
    if (chunking.parts <= 1)
      return false;
    for (Operation &op : block)
      if (!streamOps.contains(&op) && !follow(&op))
        return false;
    if (streamed &&
        chunking.inner.lookup_or(sourceOf(streamed.getValue()), -1) != 0)
      return false;
    buildLoops();
    sortTopologically(&block);
    eraseDeadOps(block);
    return true;
  }

private:
  /// The output must be the first rows of a matrix, in their order.
  void prepareStream(OutputOp output) {
    const Layout layout = layoutOf(output.getValue());
    if (!layout.isDense() || layout.offset != 0 ||
        layout.root != sourceOf(output.getValue()) || !isFloat(layout.root))
      return;
    streamed = output;
    streamOps.insert(output);
    for (Value view = output.getValue();
         view != layout.root && view.hasOneUse();
         view = view.getDefiningOp()->getOperand(0))
      streamOps.insert(view.getDefiningOp());
  }

  std::optional<LoopAxis> findAxis(Operation *op) const {
    const bool isProduct = products.contains(op);
    const auto isInner = [&](Value operand) {
      return chunking.inner.contains(operand);
    };
    if (op->getNumResults() != 1 ||
        (!isProduct && llvm::none_of(op->getOperands(), isInner)))
      return std::nullopt;
    return findLoopAxis(op, chunking.parts, [&](const LoopAxis &axis) {
      for (const auto [operand, cut] :
           llvm::zip(op->getOperands(), axis.operands))
        if (chunking.inner.lookup_or(operand, cut) != cut)
          return false;
      return !isProduct || axis.results[0] == 0;
    });
  }

  /// Says whether the op can do without whole logits.
  bool follow(Operation *op) {
    const std::optional<LoopAxis> axis = findAxis(op);
    int phase = 0;
    for (const Value operand : op->getOperands()) {
      Operation *producer = operand.getDefiningOp();
      const bool leavesLoop = chunking.members.contains(producer) &&
                              !(axis && chunking.inner.contains(operand));
      if (leavesLoop && chunking.inner.contains(operand) &&
          countOf(operand) == chunking.largeCount)
        return false;
      if (leavesLoop)
        results[phases.lookup(producer)].insert(operand);
      phase = std::max(phase, phases.lookup(producer) + (leavesLoop ? 1 : 0));
    }
    phases[op] = phase;
    if (!axis)
      return true;
    chunking.members[op] = *axis;
    const Value result = op->getResult(0);
    if (axis->results[0] != LoopAxis::kNone &&
        (countOf(result) == chunking.largeCount || countOf(result) == rows))
      chunking.inner[result] = axis->results[0];
    return true;
  }

  void buildLoops() {
    const Location location = products[0]->getLoc();
    for (const auto &[phase, values] : results) {
      LoopBuilder loop(chunking, location);
      Operation *last = values[0].getDefiningOp();
      for (const Value value : values) {
        loop.addResult(value);
        if (last->isBeforeInBlock(value.getDefiningOp()))
          last = value.getDefiningOp();
      }
      loop.finish(last);
    }
    if (!streamed)
      return;
    LoopBuilder loop(chunking, location);
    loop.addStream(sourceOf(streamed.getValue()),
                   llvm::range_size(block.getOps<StreamOp>()));
    loop.finish(streamed);
    graph::Builder b(OpBuilder::atBlockEnd(&block), streamed.getLoc());
    b.make<StreamOp>(
        streamed.getName(),
        graph::Builder::tensor(shapeOf(streamed.getValue()), b.getF32Type()));
    streamed.erase();
  }

  Block &block;
  llvm::SetVector<Operation *> products;
  int64_t rows = 0;
  Chunking chunking;
  OutputOp streamed;
  DenseSet<Operation *> streamOps;
  /// How many loops must end before an op can run.
  DenseMap<Operation *, int> phases;
  /// What the loop of each phase gives.
  std::map<int, llvm::SetVector<Value>> results;
};

struct ChunkLogits : impl::ChunkLogitsBase<ChunkLogits> {
  using Base::Base;

  void runOnOperation() override {
    if (rows <= 0) {
      emitError(UnknownLoc::get(&getContext()),
                "a chunk needs at least one row");
      return signalPassFailure();
    }
    for (Block *block : blocksOf(getOperation())) {
      const auto isReader = [](Operation *op) {
        return isa<CrossEntropyOp>(op) ||
               (isa<OutputOp>(op) && rankOf(op->getOperand(0)) >= 2);
      };
      // A loop takes in the readers that share its logits, so they are looked
      // up anew.
      for (size_t skipped = 0;;) {
        const auto readers =
            llvm::filter_to_vector(llvm::make_pointer_range(*block), isReader);
        if (skipped >= readers.size())
          break;
        skipped += LogitChunker(readers[skipped], rows).run() ? 0 : 1;
      }
    }
  }
};

} // namespace
} // namespace memopt
