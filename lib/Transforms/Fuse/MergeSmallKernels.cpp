#include "memopt/Transforms/Passes.h"

#include "FusedBuilder.h"
#include "Transforms/Pack/SlotFlow.h"
#include "Transforms/Rewriting.h"
#include "format/Program.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Graph/Functions.h"

#include <list>
#include <map>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_MERGESMALLKERNELS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// What merged kernels use together.
struct Load {
  Load() = default;
  explicit Load(FusedOp kernel) {
    int64_t read = 0;
    int64_t written = 0;
    const auto countPacks = [](Value value) {
      return scalarTypeOf(elementOf(value)).isInteger(64) ? 2 : 1;
    };
    for (const Value input : kernel.getInputs()) {
      const Value root = sourceOf(input);
      bytes += bytesOf(typeOf(root));
      read += countOf(root) > 1 || countOf(input) == 1 ? countPacks(input) : 0;
    }
    for (const Value output : kernel.getOutputs()) {
      bytes += bytesOf(typeOf(output));
      written += countPacks(output);
    }
    // A column's sum lives beside its terms, where a result replaces them.
    packs = sumsColumns(kernel) ? read + written : std::max(read, written);
    ops = static_cast<int64_t>(kernel.getBody()->getOperations().size());
  }

  static bool sumsColumns(FusedOp kernel) {
    return !kernel.getOps<ColumnSumOp>().empty();
  }

  Load operator+(Load other) const {
    other.bytes += bytes;
    other.packs += packs;
    other.ops += ops;
    return other;
  }

  /// Moving these bytes costs at most one of the driver's pages. A pack takes
  /// eight registers, and a kernel that spilled would need a stack.
  bool fits() const { return bytes <= kPageBytes && packs <= 12 && ops <= 256; }

  int64_t bytes = 0;
  int64_t packs = 0;
  int64_t ops = 0;
};

struct Batch {
  SmallVector<FusedOp> members;
  /// The member at whose place all run.
  Operation *anchor = nullptr;
  Load load;
  /// Once something needs a result or changes an operand, it cannot move down.
  bool isPinned = false;
};

class BatchFinder {
public:
  explicit BatchFinder(const SlotFlow &flow) : flow(flow) {}

  std::list<Batch> run(Block &block) {
    for (Operation &op : block) {
      if (isa<ViewLike>(op))
        continue;
      pinThoseBefore(&op);
      if (auto kernel = dyn_cast<FusedOp>(op);
          kernel && kernel.getOps<RowReduceOp>().empty() &&
          llvm::none_of(op.getUsers(), llvm::IsaPred<NextOp>))
        if (const Load load(kernel); load.fits())
          place(kernel, load);
      // Nothing should outlast a loop, which is where a tight plan peaks.
      if (isa<LoopOp>(op))
        latest.clear();
    }
    return std::move(batches);
  }

private:
  void pinThoseBefore(Operation *op) {
    for (const Value operand : op->getOperands())
      if (Batch *batch = owners.lookup(sourceOf(operand).getDefiningOp()))
        batch->isPinned = true;
    for (const Value result : op->getResults())
      if (AssignOp assignment = findAssignment(result))
        for (Batch *batch : readers.lookup(assignment.getVariable()))
          batch->isPinned = true;
  }

  bool canRunAt(FusedOp kernel, Operation *place) const {
    const auto existsThere = [&](Value input) {
      Operation *maker = sourceOf(input).getDefiningOp();
      if (!maker)
        return true;
      const Batch *batch = owners.lookup(maker);
      return (batch ? batch->anchor : maker)->isBeforeInBlock(place);
    };
    return llvm::all_of(kernel.getInputs(), existsThere) &&
           llvm::none_of(kernel.getOutputs(), findAssignment);
  }

  void place(FusedOp kernel, const Load &load) {
    Batch *&batch =
        latest[{kernel.getRows(), kernel.getColumns(), kernel.getParts(),
                Load::sumsColumns(kernel), flow.uses.lookup(kernel).slots}];
    const bool hasRoom = batch && (batch->load + load).fits();
    if (!hasRoom || !canRunAt(kernel, batch->anchor)) {
      if (!hasRoom || batch->isPinned)
        batch = &batches.emplace_back();
      batch->anchor = kernel;
    }
    batch->members.push_back(kernel);
    batch->load = batch->load + load;
    owners[kernel] = batch;
    for (const Value input : kernel.getInputs())
      if (auto read = sourceOf(input).getDefiningOp<ReadOp>())
        readers[read.getVariable()].push_back(batch);
  }

  const SlotFlow &flow;
  std::list<Batch> batches;
  /// By what decides how a kernel's threads are laid out, and which of them
  /// run.
  std::map<std::tuple<int64_t, int64_t, int64_t, bool, Slots>, Batch *> latest;
  DenseMap<Operation *, Batch *> owners;
  DenseMap<StringRef, SmallVector<Batch *>> readers;
};

void merge(const Batch &batch) {
  FusedOp first = batch.members.front();
  FusedBuilder body(first.getContext(), first.getRows(), first.getColumns());
  SmallVector<Value> outputs;
  for (FusedOp member : batch.members) {
    IRMapping scalars;
    for (const auto [input, argument] :
         llvm::zip(member.getInputs(), member.getBody()->getArguments()))
      scalars.map(argument, body.argumentFor(input));
    for (Operation &op : member.getBody()->without_terminator())
      body.b.clone(op, scalars);
    for (const auto [scalar, output] :
         llvm::zip(member.getBody()->getTerminator()->getOperands(),
                   member.getOutputs()))
      body.addResult(scalars.lookup(scalar), output.getType());
    llvm::append_range(outputs, member.getOutputs());
  }
  graph::Builder outer(batch.anchor);
  FusedOp merged = body.finish(outer, first.getParts());
  for (auto [before, after] : llvm::zip(outputs, merged.getOutputs()))
    before.replaceAllUsesWith(after);
  for (FusedOp member : batch.members)
    member.erase();
}

struct MergeSmallKernels : impl::MergeSmallKernelsBase<MergeSmallKernels> {
  void runOnOperation() override {
    if (!Target::of(getOperation()).isGpu())
      return;
    for (EntryOp entry : getOperation().getOps<EntryOp>()) {
      const SlotFlow flow(entry);
      SmallVector<Block *> blocks = {entry.getBody()};
      // Packed rows seldom fill a second micro-batch, so that is their step.
      for (LoopOp loop : entry.getOps<LoopOp>())
        if (isBatchLoop(loop) && isPacked(entry))
          blocks.push_back(loop.getBody());
      for (Block *block : blocks) {
        for (const Batch &batch : BatchFinder(flow).run(*block))
          if (batch.members.size() > 1)
            merge(batch);
        restoreOrder(*block);
        eraseDeadOps(*block);
      }
    }
  }
};

} // namespace
} // namespace memopt
