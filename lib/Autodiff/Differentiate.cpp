#include "memopt/Autodiff/Differentiate.h"

#include "CustomGradients.h"
#include "memopt/Analysis/Activity.h"

using namespace mlir;

namespace memopt {
namespace {

using namespace graph;

/// Last op first, except that a map which only one map reads follows that one,
/// so that their gradients fuse.
SmallVector<Operation *> orderBackward(Block &block) {
  llvm::SetVector<Operation *> order;
  for (Operation &op : llvm::reverse(block)) {
    size_t next = order.size();
    for (order.insert(&op); next < order.size(); ++next)
      for (const Value operand : order[next]->getOperands())
        if (isa<MapOp>(order[next]) && operand.hasOneUse() &&
            operand.getDefiningOp<MapOp>())
          order.insert(operand.getDefiningOp());
  }
  return SmallVector<Operation *>(order.getArrayRef());
}

/// Rounds a cotangent where it is made, so that it does not wait in f32.
void hoistRounding(iterator_range<Block::iterator> backward) {
  DenseSet<Operation *> maps;
  for (Operation &op : llvm::make_early_inc_range(backward)) {
    auto map = dyn_cast<MapOp>(op);
    if (!map)
      continue;
    maps.insert(map);
    const Value input = map.getInputs()[0];
    if (map.getFunction() == Function::Copy &&
        maps.contains(input.getDefiningOp()) &&
        bytesOf(typeOf(map)) < bytesOf(typeOf(input)))
      map->moveAfter(input.getDefiningOp());
  }
}

class ReverseSweep final : public Cotangents {
public:
  explicit ReverseSweep(EntryOp entry)
      : active(findActiveValues(entry)), custom(entry),
        b(OpBuilder::atBlockEnd(entry.getBody()), entry.getLoc()) {}

  void add(Value operand, function_ref<Value()> build) override {
    if (!active.contains(operand))
      return;
    // Terms wait so that their sum fuses with its reader, but not without
    // bound, since each stays live.
    constexpr size_t kMostWaitingTerms = 4;
    const Operation *lastBefore = &b.getInsertionBlock()->back();
    const Value term = build();
    if (const Operation *last = &b.getInsertionBlock()->back();
        last != lastBefore && term.getDefiningOp() == last &&
        joinProducts(operand, term))
      return;
    if (terms[operand].size() == kMostWaitingTerms)
      terms[operand] = {sumTerms(operand)};
    terms[operand].push_back(term);
  }

  /// Parts that do not overlap wait, and become one term. Padding each of a
  /// fused projection's queries, keys and values would write the whole thrice.
  void addPart(Value operand, int64_t axis, int64_t start,
               Value cotangent) override {
    const Part part{axis, start, start + shapeOf(cotangent)[axis],
                    b.cast(cotangent, elementOf(operand))};
    if (llvm::any_of(parts[operand], [&](const Part &other) {
          return other.axis != axis ||
                 (other.start < part.end && start < other.end);
        }))
      joinParts(operand);
    parts[operand].push_back(part);
  }

  void refuse(Value operand, StringRef what) override {
    if (active.contains(operand))
      refused = what;
  }

  Value take(Value result) override {
    if (!terms.contains(result))
      return b.splat(0, shapeOf(result), elementOf(result));
    const Value sum = sumTerms(result);
    terms.erase(result);
    return sum;
  }

  std::optional<Gradients> run(Block &block, Value result, Value cotangent) {
    const SmallVector<Operation *> order = orderBackward(block);
    add(result, [&] { return cotangent; });
    Gradients gradients;
    for (Operation *op : order) {
      for (const Value each : op->getResults())
        joinParts(each);
      if (auto tap = dyn_cast<TapOp>(op)) {
        b.location = op->getLoc();
        custom.pass(b, tap, terms.contains(tap) ? take(tap) : Value(), *this);
      }
      if (llvm::none_of(op->getResults(),
                        [&](Value each) { return terms.contains(each); }))
        continue;
      b.location = op->getLoc();
      if (auto read = dyn_cast<ReadOp>(op)) {
        const Value term = sumTerms(read);
        Value &gradient = gradients[read.getVariableAttr().getAttr()];
        gradient = gradient ? b.add(gradient, term) : term;
      } else if (failed(applyRule(op))) {
        return std::nullopt;
      }
    }
    hoistRounding(
        make_range(std::next(order.front()->getIterator()), block.end()));
    return gradients;
  }

private:
  struct Part {
    int64_t axis;
    int64_t start;
    int64_t end;
    Value cotangent;
  };

  void joinParts(Value whole) {
    SmallVector<Part> waiting = parts.lookup(whole);
    if (!parts.erase(whole) || waiting.empty())
      return;
    llvm::sort(waiting, [](const Part &lhs, const Part &rhs) {
      return lhs.start < rhs.start;
    });
    const int64_t axis = waiting.front().axis;
    SmallVector<Value> pieces;
    int64_t filled = 0;
    const auto fillUpTo = [&](int64_t end) {
      Shape shape(shapeOf(whole));
      shape[axis] = end - filled;
      if (end > filled)
        pieces.push_back(b.splat(0, shape, elementOf(whole)));
    };
    for (const Part &part : waiting) {
      fillUpTo(part.start);
      pieces.push_back(part.cotangent);
      filled = part.end;
    }
    fillUpTo(shapeOf(whole)[axis]);
    add(whole, [&] { return b.concat(pieces, axis); });
  }

  /// An adapted layer's input has a deep product and then a thin one as terms.
  bool joinProducts(Value operand, Value newTerm) {
    auto product = newTerm.getDefiningOp<MatmulOp>();
    MatmulOp earlier = std::exchange(lastProducts[operand], product);
    if (!product || !earlier || terms[operand].back() != earlier.getResult())
      return false;
    const Value sum = earlier.buildSumWith(b, product);
    if (sum)
      terms[operand].back() = sum;
    return sum != nullptr;
  }

  Value sumTerms(Value value) {
    const ArrayRef<Value> waiting = terms[value];
    Value sum = waiting.front();
    for (const Value term : waiting.drop_front())
      sum = b.add(sum, term);
    return sum;
  }

  /// An image's cotangent is stored, in the image's type. A skip connection
  /// that waits with the same one takes that copy, so that none lasts in f32.
  Value takeFirst(Operation *op) {
    const Value cotangent = take(op->getResult(0));
    if (!isa<ChannelsLast>(op))
      return cotangent;
    const Value rounded = b.cast(cotangent, elementOf(op->getResult(0)));
    for (auto &[value, waiting] : terms)
      if (elementOf(value) == elementOf(rounded))
        llvm::replace(waiting, cotangent, rounded);
    return rounded;
  }

  LogicalResult applyRule(Operation *op) {
    auto rule = dyn_cast<Differentiable>(op);
    if (rule)
      rule.differentiate(b, takeFirst(op), *this);
    if (llvm::any_of(op->getResults(),
                     [&](Value each) { return terms.contains(each); }))
      return op->emitOpError("has no gradient rule, and the loss depends on a "
                             "trained parameter through it");
    if (!refused.empty())
      return op->emitOpError() << "has no gradient for its " << refused
                               << ", which depends on a trained parameter";
    return success();
  }

  DenseSet<Value> active;
  CustomGradients custom;
  graph::Builder b;
  DenseMap<Value, SmallVector<Value, 2>> terms;
  DenseMap<Value, SmallVector<Part>> parts;
  /// By value, the last product that was built as its term alone.
  DenseMap<Value, MatmulOp> lastProducts;
  StringRef refused;
};

} // namespace

std::optional<Gradients> differentiate(EntryOp entry, Value result,
                                       Value cotangent) {
  return ReverseSweep(entry).run(*entry.getBody(), result, cotangent);
}

void eraseCustomGradients(EntryOp entry) {
  for (CustomGradientOp rule :
       llvm::make_early_inc_range(entry.getOps<CustomGradientOp>()))
    rule.erase();
  for (TapOp tap : entry.getOps<TapOp>())
    tap.replaceAllUsesWith(tap.getValue());
}

} // namespace memopt
