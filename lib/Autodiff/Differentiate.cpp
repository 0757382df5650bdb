#include "memopt/Autodiff/Differentiate.h"

#include "memopt/Analysis/Activity.h"

using namespace mlir;

namespace memopt {
namespace {

using namespace graph;

class ReverseSweep final : public Cotangents {
public:
  explicit ReverseSweep(EntryOp entry)
      : active(findActiveValues(entry)),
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

  void refuse(Value operand, StringRef what) override {
    if (active.contains(operand))
      refused = what;
  }

  std::optional<Gradients> run(Block &block, Value result, Value cotangent) {
    add(result, [&] { return cotangent; });
    Gradients gradients;
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(llvm::reverse(block)))) {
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
    return gradients;
  }

private:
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

  LogicalResult applyRule(Operation *op) {
    auto rule = dyn_cast<Differentiable>(op);
    if (!rule || llvm::any_of(op->getResults().drop_front(),
                              [&](Value each) { return terms.contains(each); }))
      return op->emitOpError("has no gradient rule, and the loss depends on a "
                             "trained parameter through it");
    rule.differentiate(b, sumTerms(op->getResult(0)), *this);
    if (!refused.empty())
      return op->emitOpError() << "has no gradient for its " << refused
                               << ", which depends on a trained parameter";
    return success();
  }

  DenseSet<Value> active;
  graph::Builder b;
  DenseMap<Value, SmallVector<Value, 2>> terms;
  /// By value, the last product that was built as its term alone.
  DenseMap<Value, MatmulOp> lastProducts;
  StringRef refused;
};

} // namespace

std::optional<Gradients> differentiate(EntryOp entry, Value result,
                                       Value cotangent) {
  return ReverseSweep(entry).run(*entry.getBody(), result, cotangent);
}

} // namespace memopt
