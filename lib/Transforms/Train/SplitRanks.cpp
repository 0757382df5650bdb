#include "memopt/Transforms/Passes.h"

#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"
#include "base/Error.h"
#include "format/Program.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SPLITRANKS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// How ranks divide a value: `axis` is [outer, rank, rest], as the rows of a
/// matrix that was [time, batch, feature] are.
struct Cut {
  int64_t axis = kWhole;
  int64_t outer = 1;
  bool operator==(const Cut &) const = default;

  Shape unfold(ArrayRef<int64_t> shape) const {
    Shape unfolded(shape);
    unfolded[axis] /= outer;
    unfolded.insert(unfolded.begin() + axis, outer);
    return unfolded;
  }
};

/// Follows the batch from an entry's inputs. Each op that can run on a rank's
/// rows is cloned on them, and its results are joined again for its readers.
/// Readers that run on rows too look through the join, which is then dead. So
/// any graph stays right, and only what needs other ranks' rows communicates.
class RankSplitter {
public:
  RankSplitter(EntryOp entry, int64_t batch)
      : entry(entry), ranks(ranksOf(entry)), batch(batch), b(entry) {}

  void run() {
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(*entry.getBody()))) {
      b.setInsertionPointAfter(op);
      b.location = op->getLoc();
      follow(op);
    }
    eraseDeadOps(*entry.getBody());
  }

  /// The outputs of which each rank gives its own rows.
  SmallVector<StringRef> splitOutputs;

private:
  void follow(Operation *op) {
    const auto *const first =
        llvm::find_if(op->getOpOperands(),
                      [&](auto &use) { return cuts.contains(use.get()); });
    if (auto input = dyn_cast<InputOp>(op); input && isDivided(input))
      return join(input,
                  cloneOnSlice(b, op, {{}, {0}}, ranks, {})->getResult(0), {0});
    if (auto output = dyn_cast<OutputOp>(op))
      return splitOutput(output);
    if (first == op->getOpOperands().end())
      return;
    const Cut cut = cuts.lookup(first->get());
    if (auto moments = dyn_cast<MomentsOp>(op)) {
      if (cut.axis + 1 < rankOf(moments.getInput()))
        moments.replaceAllUsesWith(
            moments.buildOverRanks(b, partOf(moments.getInput(), cut)));
    } else if (auto reshape = dyn_cast<ReshapeOp>(op)) {
      followReshape(reshape, cut);
    } else if (const std::optional<LoopAxis> axis = findAxis(op, cut.outer)) {
      Operation *clone = cloneOnParts(op, *axis, cut.outer);
      for (const auto [whole, part, along] :
           llvm::zip(op->getResults(), clone->getResults(), axis->results))
        join(whole, part, {along, cut.outer});
    }
  }

  /// The result is cut where as many elements come before as in the source.
  void followReshape(ReshapeOp reshape, Cut cut) {
    int64_t before =
        productOf(shapeOf(reshape.getSource()).take_front(cut.axis)) *
        cut.outer;
    Shape shape(shapeOf(reshape));
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] % (before * ranks) == 0) {
        shape[axis] /= ranks;
        return join(reshape, b.reshape(partOf(reshape.getSource(), cut), shape),
                    {axis, before});
      }
      if (before % shape[axis] != 0)
        return;
      before /= shape[axis];
    }
  }

  std::optional<LoopAxis> findAxis(Operation *op, int64_t outer) const {
    return findLoopAxis(op, outer * ranks, [&](const LoopAxis &axis) {
      return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
        const Cut cut{axis.operands[operand.getOperandNumber()], outer};
        return cuts.lookup_or(operand.get(), cut) == cut;
      });
    });
  }

  void join(Value whole, Value part, Cut cut) {
    if (cut.axis == kWhole)
      return whole.replaceAllUsesWith(b.sumOverRanks(part));
    const Value joined =
        b.reshape(unstack(b, b.stackRanks(part), cut.unfold(shapeOf(part)),
                          cut.axis + 1, cut.unfold(shapeOf(whole))),
                  shapeOf(whole));
    whole.replaceAllUsesWith(joined);
    cuts[joined] = cut;
    parts[{joined, cut.axis, cut.outer}] = part;
  }

  Operation *cloneOnParts(Operation *op, const LoopAxis &axis, int64_t outer) {
    SmallVector<Value> operands;
    for (const auto [operand, along] :
         llvm::zip(op->getOperands(), axis.operands))
      operands.push_back(along == kWhole ? operand
                                         : partOf(operand, {along, outer}));
    Operation *clone = cast<Sliceable>(op).buildSlice(b, axis, ranks, operands);
    if (auto norm = dyn_cast<BatchNormOp>(clone))
      norm.setOverRanks(norm.getOfBatch() && axis.operands[1] == kWhole);
    return clone;
  }

  Value partOf(Value value, Cut cut) {
    if (const Value known = parts.lookup({value, cut.axis, cut.outer}))
      return known;
    const Value part = buildPart(value, cut);
    return parts[{value, cut.axis, cut.outer}] = part;
  }

  /// What no input feeds, such as positions, is made for the rank's rows alone.
  Value buildPart(Value value, Cut cut) {
    Operation *op = value.getDefiningOp();
    const std::optional<LoopAxis> axis =
        findLoopAxis(op, cut.outer * ranks, [&](const LoopAxis &each) {
          return cutOf(value, each) == cut.axis;
        });
    if (axis && !cuts.contains(value))
      return cloneOnParts(op, *axis, cut.outer)
          ->getResult(cast<OpResult>(value).getResultNumber());
    if (cut.outer == 1)
      return b.share(value, cut.axis);
    Shape shape(shapeOf(value));
    shape[cut.axis] /= ranks;
    return b.reshape(
        b.share(b.reshape(value, cut.unfold(shapeOf(value))), cut.axis + 1),
        shape);
  }

  void splitOutput(OutputOp output) {
    const Value value = output.getValue();
    if (rankOf(value) == 0 || shapeOf(value)[0] != batch)
      return;
    b.setInsertionPoint(output);
    output.getValueMutable().assign(partOf(value, {0}));
    splitOutputs.push_back(output.getName());
  }

  EntryOp entry;
  int64_t ranks;
  int64_t batch;
  graph::Builder b;
  /// The joined values, and how the ranks computed them.
  DenseMap<Value, Cut> cuts;
  DenseMap<std::tuple<Value, int64_t, int64_t>, Value> parts;
};

/// The rows of the batch, which `ranks` divides. Throws Error.
int64_t checkBatch(ModuleOp module, int64_t ranks) {
  const int64_t batch = findBatchRows(module);
  if (batch == 0)
    fail("--gpus splits the batch, and the model's inputs do not all have it "
         "as their first axis");
  if (batch % ranks == 0)
    return batch;
  int64_t fewer = ranks;
  while (batch % fewer != 0)
    --fewer;
  fail("a batch of ", batch, " cannot be split over ", ranks,
       " GPUs\nnote: the model's batch is that of all GPUs together; export it "
       "with ",
       ceilDiv(batch, ranks) * ranks, " rows, or use --gpus=", fewer);
}

void noteGatheredRows(EntryOp entry) {
  for (AllGatherOp gather : entry.getOps<AllGatherOp>())
    if (!gather.getInputs()[0].getDefiningOp<MomentsOp>())
      return appendText(
          entry->getParentOp(), attributes::kNotes,
          concat("an op",
                 labelOf(gather).empty()
                     ? ""
                     : " after '" + labelOf(gather).str() + "'",
                 " needs the whole batch, so each GPU gathers all its rows"));
}

struct SplitRanks : impl::SplitRanksBase<SplitRanks> {
  using Base::Base;

  void runOnOperation() override {
    try {
      if (count < 1 || count > kMostRanks)
        fail("--gpus takes a number from 1 to ", kMostRanks);
      if (count > 1)
        split(getOperation());
    } catch (const Error &error) {
      emitError(UnknownLoc::get(&getContext()), error.what());
      signalPassFailure();
    }
  }

  void split(ModuleOp module) {
    const int64_t batch = checkBatch(module, count);
    setInteger(module, attributes::kRanks, count);
    Target target = Target::of(module);
    target.runtimeBytes += target.ncclBytes;
    target.attachTo(module);
    for (auto [index, entry] : llvm::enumerate(module.getOps<EntryOp>())) {
      RankSplitter splitter(entry, batch);
      splitter.run();
      if (index == 0)
        noteGatheredRows(entry);
      for (const StringRef output : splitter.splitOutputs)
        appendText(module, attributes::kSplitOutputs, output);
    }
  }
};

} // namespace
} // namespace memopt
