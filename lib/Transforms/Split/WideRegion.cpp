#include "WideRegion.h"

#include "mlir/Analysis/TopologicalSortUtils.h"

using namespace mlir;

namespace memopt {

using namespace graph;

namespace {

/// No layer has more ops. The bound keeps the pass linear in a model's depth.
constexpr size_t kMostOps = 400;

/// Whether a value takes memory that grows with the batch.
bool isActivation(Value value) {
  Operation *source = sourceOf(value).getDefiningOp();
  return source && !isa<ConstantOp, IotaOp, InputOp, LoopOp>(source) &&
         !isWeight(value);
}

/// Tails that can share one loop, with the ops on the paths between them.
class Cluster {
public:
  Cluster(const Chunking &wide, Operation *first)
      : wide(wide), first(first), chunking(wide) {
    chunking.members.clear();
    chunking.inner.clear();
  }

  /// Leaves the cluster as it was if the tail needs all of one of its results.
  bool add(Operation *tail) {
    Cluster grown = *this;
    if (!grown.take(tail, wide.members.at(tail)))
      return false;
    chunking = std::move(grown.chunking);
    sources = std::move(grown.sources);
    last = tail;
    return true;
  }

  void build() {
    Operation *before = first->getPrevNode();
    Operation *after = last->getNextNode();
    LoopBuilder loop(chunking, first->getLoc());
    bool hasResult = false;
    for (Operation *op : sources) {
      for (const Value result : op->getResults()) {
        if (llvm::all_of(result.getUsers(), [&](Operation *user) {
              return chunking.members.contains(user);
            }))
          continue;
        loop.addResult(result);
        hasResult = true;
      }
    }
    if (!hasResult)
      return;
    Block *block = loop.finish(last)->getBlock();
    sortTopologically(
        block, {before ? std::next(before->getIterator()) : block->begin(),
                after ? after->getIterator() : block->end()});
  }

private:
  /// Nothing if that is too far to tell.
  std::optional<bool> dependsOnCluster(Value value) const {
    llvm::SetVector<Operation *> seen;
    const auto visit = [&](Value each) {
      if (Operation *op = each.getDefiningOp();
          op && !op->isBeforeInBlock(first))
        seen.insert(op);
    };
    visit(value);
    for (size_t index = 0; index < seen.size(); ++index) {
      if (sources.contains(seen[index]))
        return true;
      if (index == kMostOps)
        return std::nullopt;
      llvm::for_each(seen[index]->getOperands(), visit);
    }
    return false;
  }

  bool takeOperand(Value operand, int64_t cut) {
    Operation *producer = operand.getDefiningOp();
    if (const auto member = chunking.members.find(producer);
        member != chunking.members.end())
      return cut != kWhole && cutOf(operand, member->second) == cut;
    if (wide.inner.lookup_or(operand, kWhole) == cut && cut != kWhole)
      return take(producer, wide.members.at(producer));
    const std::optional<bool> depends = dependsOnCluster(operand);
    if (depends != true)
      return depends.has_value();
    const auto axis =
        findLoopAxis(producer, chunking.parts, [&](const LoopAxis &each) {
          return cut != kWhole && cutOf(operand, each) == cut;
        });
    return axis && producer->getNumResults() == 1 &&
           chunking.members.size() < kMostOps && take(producer, *axis);
  }

  bool take(Operation *op, const LoopAxis &axis) {
    for (const auto [operand, cut] :
         llvm::zip(op->getOperands(), axis.operands))
      if (!takeOperand(operand, cut))
        return false;
    chunking.members[op] = axis;
    for (const Value result : op->getResults()) {
      if (cutOf(result, axis) != kWhole)
        chunking.inner[result] = cutOf(result, axis);
      if (!wide.inner.contains(result))
        sources.insert(op);
    }
    return true;
  }

  const Chunking &wide;
  Operation *first;
  Operation *last = nullptr;
  Chunking chunking;
  /// The members whose results the loop may give.
  llvm::SetVector<Operation *> sources;
};

} // namespace

/// Takes in an op that makes or reads a wide value, and then its neighbours.
bool WideRegion::spread(Operation *op, IsWide isWide) {
  const auto agrees = [&](const LoopAxis &axis) {
    for (const auto [value, cut] :
         llvm::zip(llvm::concat<Value>(ValueRange(op->getOperands()),
                                       ValueRange(op->getResults())),
                   llvm::concat<const int64_t>(axis.operands, axis.results)))
      if (wide.inner.lookup_or(value, cut) != cut)
        return false;
    return true;
  };
  if (const auto member = wide.members.find(op); member != wide.members.end())
    return agrees(member->second);
  const std::optional<LoopAxis> axis = findLoopAxis(op, wide.parts, agrees);
  if (!axis || op->getNumResults() != 1 || wide.members.size() == kMostOps)
    return false;
  wide.members[op] = *axis;

  SmallVector<Value> found;
  for (const auto [value, cut] :
       llvm::zip(llvm::concat<Value>(ValueRange(op->getOperands()),
                                     ValueRange(op->getResults())),
                 llvm::concat<const int64_t>(axis->operands, axis->results)))
    if (cut != kWhole && isWide(sourceOf(value)) && isActivation(value) &&
        wide.inner.try_emplace(value, cut).second)
      found.push_back(value);
  if (!wide.inner.contains(op->getResult(0)))
    tails.push_back(op);
  return llvm::all_of(found, [&](Value value) {
    return spread(value.getDefiningOp(), isWide) &&
           llvm::all_of(value.getUsers(),
                        [&](Operation *user) { return spread(user, isWide); });
  });
}

bool WideRegion::spreadOverRows(Value product, IsWide isWide) {
  wide.largeCount = countOf(product);
  wide.roundsSums = true;
  wide.over = LoopKind::Rows;
  wide.inner[product] = 0;
  if (!spread(product.getDefiningOp(), isWide) ||
      !llvm::all_of(product.getUsers(),
                    [&](Operation *user) { return spread(user, isWide); }))
    return false;
  llvm::sort(tails, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  return true;
}

std::optional<WideRegion> WideRegion::aroundProduct(MatmulOp product,
                                                    int64_t parts) {
  WideRegion region;
  region.wide.parts = parts;
  region.wide.roundsWeights =
      sourceOf(product.getRhs()).getDefiningOp<DequantizeOp>() != nullptr;
  const auto isWide = [&](Value value) {
    return countOf(value) == countOf(product);
  };
  return region.spreadOverRows(product, isWide) ? std::optional(region)
                                                : std::nullopt;
}

std::optional<WideRegion> WideRegion::aroundExperts(ExpertMatmulOp product,
                                                    int64_t parts) {
  WideRegion region;
  region.wide.parts = parts;
  region.wide.roundsWeights =
      sourceOf(product.getRhs()).getDefiningOp<DequantizeOp>() != nullptr;
  const ArrayRef<int64_t> pairs = shapeOf(product.getChoices());
  const auto isWide = [&](Value value) {
    return rankOf(value) >= 3 && shapeOf(value).take_front(2) == pairs &&
           countOf(value) > productOf(pairs);
  };
  return region.spreadOverRows(product, isWide) ? std::optional(region)
                                                : std::nullopt;
}

void WideRegion::growBackward(Operation *op, int64_t smallest) {
  constexpr size_t kMostRepeated = 64;
  const LoopAxis axis = wide.members.at(op);
  for (const auto [operand, cut] :
       llvm::zip(op->getOperands(), axis.operands)) {
    Operation *producer = operand.getDefiningOp();
    if (cut == kWhole || !isActivation(operand) ||
        countOf(sourceOf(operand)) < smallest ||
        sourceOf(operand).getDefiningOp()->getNumResults() != 1 ||
        wide.members.contains(producer) || wide.members.size() >= kMostRepeated)
      continue;
    if (const auto found =
            findLoopAxis(producer, wide.parts, [&](const LoopAxis &each) {
              return each.results[0] == cut;
            })) {
      wide.members[producer] = *found;
      wide.inner[operand] = cut;
      growBackward(producer, smallest);
    }
  }
}

std::optional<WideRegion> WideRegion::beforeAttention(Operation *attention,
                                                      int64_t parts) {
  constexpr int64_t kHeadAxis = 2;
  const auto axis = findLoopAxis(attention, parts, [](const LoopAxis &each) {
    return each.results[0] == kHeadAxis;
  });
  if (!axis)
    return std::nullopt;
  WideRegion region;
  const int64_t smallest = countOf(attention->getOperand(1));
  region.wide.parts = parts;
  region.wide.largeCount = smallest;
  region.wide.over = LoopKind::Heads;
  region.wide.members[attention] = *axis;
  region.tails = {attention};
  region.growBackward(attention, smallest);
  return region;
}

void WideRegion::buildLoops() const {
  for (ArrayRef<Operation *> left = tails; !left.empty();) {
    Cluster cluster(wide, left.front());
    // The first always joins, since nothing before it can depend on it.
    while (!left.empty() && cluster.add(left.front()))
      left = left.drop_front();
    cluster.build();
  }
}

} // namespace memopt
