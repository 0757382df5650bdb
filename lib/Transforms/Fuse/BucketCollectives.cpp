#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Support/Module.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_BUCKETCOLLECTIVES
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// More would not fit the arguments of one of NCCL's kernels.
constexpr size_t kMostMembers = 16;

bool isRead(Value value) {
  return outerSourceOf(value).getDefiningOp<ReadOp>() != nullptr;
}

/// Whether an op rounds a share of a weight for the gather that reads it.
bool roundsShare(Operation *op) {
  return isa_and_nonnull<FusedOp>(op) && op->getNumOperands() == 1 &&
         isRead(op->getOperand(0)) && op->hasOneUse() &&
         isa<AllGatherOp>(*op->user_begin());
}

bool gathersWeights(Operation *op) {
  return isa<AllGatherOp>(op) && !findAssignment(op->getResult(0)) &&
         llvm::all_of(op->getOperands(), [](Value operand) {
           return isRead(operand) || roundsShare(operand.getDefiningOp());
         });
}

class Bucketer {
public:
  Bucketer(Block &block, int64_t fullBytes)
      : block(block), fullBytes(fullBytes) {}

  void run() {
    for (const Collective op : llvm::to_vector(block.getOps<Collective>()))
      if (Operation *source = sourceOf(op->getOperand(0)).getDefiningOp();
          source && !gathersWeights(op))
        op->moveAfter(source);
    placeOnDemand();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block)))
      visit(op);
    for (auto &[kind, bucket] : buckets)
      close(bucket);
    hoistAccumulations();
    placeOnDemand();
  }

private:
  using Bucket = SmallVector<Operation *>;

  /// Puts gathers of weights, and the ops that do no work, just before their
  /// first readers.
  void placeOnDemand() {
    const auto waits = [](Operation *op) {
      return isa<ViewLike, ReadOp, IotaOp>(op) || roundsShare(op) ||
             gathersWeights(op);
    };
    llvm::SetVector<Operation *> order;
    const std::function<void(Operation *)> place = [&](Operation *op) {
      for (const Value operand : op->getOperands())
        if (Operation *source = operand.getDefiningOp();
            source && !order.contains(source))
          place(source);
      order.insert(op);
    };
    for (Operation &op : block)
      if (!waits(&op))
        place(&op);
    for (Operation *op : order)
      op->moveBefore(&block, block.end());
  }

  /// Weights are gathered where the first of a bucket is read. The other
  /// collectives start when the last is ready, so a reader closes their bucket.
  void visit(Operation *op) {
    for (auto &[kind, bucket] : buckets)
      if (!kind.second && !isa<ViewLike>(op) && reads(op, bucket))
        close(bucket);
    auto collective = dyn_cast<Collective>(op);
    if (!collective)
      return;
    Bucket &bucket = buckets[{op->getName(), gathersWeights(op)}];
    // What fills a bucket alone holds up no other.
    if (collective.getSentBytes() >= fullBytes)
      return;
    bucket.push_back(op);
    int64_t bytes = 0;
    for (Operation *member : bucket)
      bytes += cast<Collective>(member).getSentBytes();
    if (bytes >= fullBytes || bucket.size() == kMostMembers)
      close(bucket);
  }

  static bool reads(Operation *op, const Bucket &bucket) {
    return llvm::any_of(op->getOperands(), [&](Value operand) {
      return llvm::is_contained(bucket, sourceOf(operand).getDefiningOp());
    });
  }

  static void close(Bucket &bucket) {
    const Bucket members = std::exchange(bucket, {});
    if (members.size() < 2)
      return;
    OperationState state(members[0]->getLoc(), members[0]->getName());
    for (Operation *member : members) {
      state.addOperands(member->getOperands());
      state.addTypes(member->getResultTypes());
    }
    ResultRange results = OpBuilder(members.back()).create(state)->getResults();
    for (Operation *member : members) {
      member->replaceAllUsesWith(results.take_front(member->getNumResults()));
      results = results.drop_front(member->getNumResults());
      member->erase();
    }
  }

  /// A loop adds each bucket to its sums once the next one has started.
  void hoistAccumulations() {
    Operation *previous = nullptr;
    for (const ReduceScatterOp op :
         llvm::to_vector(block.getOps<ReduceScatterOp>())) {
      for (Operation *user : previous ? llvm::to_vector(previous->getUsers())
                                      : SmallVector<Operation *>())
        if (isa<FusedOp>(user) && user->getNumOperands() == 2 &&
            llvm::all_of(user->getUsers(), llvm::IsaPred<NextOp>))
          user->moveAfter(op);
      previous = op;
    }
  }

  Block &block;
  int64_t fullBytes;
  /// By the op, and whether it gathers weights.
  llvm::MapVector<std::pair<OperationName, int>, Bucket> buckets;
};

struct BucketCollectives : impl::BucketCollectivesBase<BucketCollectives> {
  void runOnOperation() override {
    // At this size the latency is a fifth of the time.
    const Target target = Target::of(getOperation());
    const auto efficient =
        static_cast<int64_t>(4 * target.peerSeconds * target.peerBandwidth);
    for (Block *block : blocksOf(getOperation())) {
      int64_t total = 0;
      for (Collective op : block->getOps<Collective>())
        total += op.getSentBytes();
      // A bucket is live as a whole, so a small model has smaller ones.
      if (total > 0)
        Bucketer(*block, std::min(efficient, total / 16)).run();
    }
  }
};

} // namespace
} // namespace memopt
