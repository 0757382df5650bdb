#include "memopt/Transforms/Passes.h"

#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Graph/Builder.h"
#include "memopt/Planning/Rematerialize.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_REMATERIALIZEVALUES
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Writes an entry's kernels again in the order of a schedule.
class ScheduleWriter {
public:
  ScheduleWriter(EntryOp entry, const StorageModel &model)
      : block(*entry.getBody()), model(model),
        b(OpBuilder::atBlockEnd(&block), entry.getLoc()) {}

  void write(const planning::Schedule &schedule) {
    std::vector<DenseSet<Value>> skipped(schedule.size());
    for (const planning::Copy &copy : findCopies(model.problem, schedule))
      if (copy.size == 0)
        skipped[copy.written].insert(model.values[copy.tensor]);

    const auto earlier = llvm::to_vector(llvm::make_pointer_range(block));
    for (const auto [node, unread] : llvm::zip(schedule, skipped))
      if (const Kernel kernel = model.kernels[node])
        run(kernel, unread);
    for (Operation *op : earlier) {
      if (isa<OutputOp, AssignOp>(op)) {
        op->setOperand(0, latest.lookup(op->getOperand(0)));
        op->moveBefore(&block, block.end());
      }
    }
    eraseDeadOps(block);
  }

private:
  void run(Operation *kernel, const DenseSet<Value> &unread) {
    const auto operands =
        llvm::map_to_vector(kernel->getOperands(), [&](Value operand) {
          const Value copy = latest.lookup(sourceOf(operand));
          return copy ? b.replayViews(operand, copy) : operand;
        });
    BitVector dropped;
    for (const Value result : kernel->getResults())
      dropped.push_back(unread.contains(result));

    Operation *clone = nullptr;
    if (auto fused = dyn_cast<FusedOp>(kernel)) {
      clone = fused.cloneWithout(b, operands, dropped);
    } else {
      clone = b.clone(*kernel);
      clone->setOperands(operands);
    }
    if (!alreadyRun.insert(kernel).second)
      clone->setDiscardableAttr(attributes::kRecomputed, b.getUnitAttr());
    unsigned next = 0;
    for (const OpResult result : kernel->getResults())
      if (!dropped[result.getResultNumber()])
        latest[result] = clone->getResult(next++);
  }

  Block &block;
  const StorageModel &model;
  graph::Builder b;
  DenseMap<Value, Value> latest;
  DenseSet<Operation *> alreadyRun;
};

struct RematerializeValues
    : impl::RematerializeValuesBase<RematerializeValues> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Target target = Target::of(module);
    const int64_t persistent = PersistentRegion(module).size;
    int64_t launches = 0;
    for (EntryOp entry : module.getOps<EntryOp>())
      for (const Kernel kernel : entry.getOps<Kernel>())
        launches += countLaunches(kernel);

    // Entries overlay, so each may use what an earlier one needed.
    int64_t needed = 0;
    for (EntryOp entry : module.getOps<EntryOp>()) {
      const std::optional<StorageModel> model =
          StorageModel::build(*entry.getBody(), target);
      if (!model)
        return signalPassFailure();
      const auto launchesWith = [&](size_t steps) {
        return launches + static_cast<int64_t>(steps) -
               std::ssize(model->kernels);
      };
      const planning::Schedule schedule =
          planning::rematerialize(model->problem, [&](size_t steps) {
            return std::max(needed,
                            target.arenaLimit(budget, launchesWith(steps)) -
                                persistent);
          });
      needed = std::max(needed,
                        packCopies(findCopies(model->problem, schedule)).size);
      launches = launchesWith(schedule.size());
      if (schedule != inGivenOrder(model->problem))
        ScheduleWriter(entry, *model).write(schedule);
    }
  }
};

} // namespace
} // namespace memopt
