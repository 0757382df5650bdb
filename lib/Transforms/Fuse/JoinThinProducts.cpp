#include "memopt/Transforms/Passes.h"

#include "ThinProducts.h"
#include "Transforms/LoopBuilder.h"
#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_JOINTHINPRODUCTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;
using Products = SmallVector<MatmulOp>;

/// Slices at multiples of 8 stay aligned for the fast kernels.
bool isThin(int64_t size, int64_t beside) {
  return size % 8 == 0 && size <= 64 && 8 * size <= beside;
}

bool comesBefore(Operation *lhs, Operation *rhs) {
  return lhs->isBeforeInBlock(rhs);
}

/// Moves up the ops that a weight is made by.
void hoist(Value weight, Operation *reader) {
  Operation *op = weight.getDefiningOp();
  if (!op || comesBefore(op, reader))
    return;
  for (const Value operand : op->getOperands())
    hoist(operand, reader);
  op->moveBefore(reader);
}

/// The products with a thin addend that are terms of a sum, and serve it alone.
void findTerms(Value value, Products &terms) {
  for (const Value term : matchMap(value, Function::Add)) {
    if (!term.hasOneUse())
      continue;
    auto product = term.getDefiningOp<MatmulOp>();
    auto thin = product && product.hasAddend()
                    ? product.getBias().getDefiningOp<MatmulOp>()
                    : nullptr;
    if (isPlainProduct(thin) && thin->hasOneUse() && isWeight(thin.getRhs()) &&
        isThin(thin.getDepth(), shapeOf(thin)[1]))
      terms.push_back(product);
    findTerms(term, terms);
  }
}

class Joiner {
public:
  explicit Joiner(Block &block) : block(block) {}

  void run() {
    for (const Products &group : groupBy(/*side=*/0))
      joinByWeights(group);
    // The backward pass has the layers in the opposite order.
    for (const Products &group : groupBy(/*side=*/1))
      joinGradients(llvm::to_vector(llvm::reverse(group)));
    for (MapOp sum : llvm::to_vector(llvm::reverse(block.getOps<MapOp>())))
      joinAddends(sum);
    eraseDeadOps(block);
  }

private:
  /// The thin products that have one operand in common.
  std::vector<Products> groupBy(unsigned side) {
    std::vector<Products> groups;
    DenseMap<Value, SmallVector<size_t>> byRoot;
    for (MatmulOp product : block.getOps<MatmulOp>()) {
      const Value shared = product->getOperand(side);
      if (!isPlainProduct(product) || isWeight(shared) ||
          isWeight(product->getOperand(1 - side)) != (side == 0) ||
          !isThin(shapeOf(product)[1 - side], shapeOf(shared)[1]))
        continue;
      SmallVector<size_t> &known = byRoot[layoutOf(shared).root];
      const auto *found = llvm::find_if(known, [&](size_t index) {
        MatmulOp first = groups[index].front();
        return areAlike(first->getOperand(side), shared) &&
               elementOf(first) == elementOf(product);
      });
      if (found == known.end()) {
        known.push_back(groups.size());
        groups.push_back({product});
      } else {
        groups[*found].push_back(product);
      }
    }
    llvm::erase_if(groups,
                   [](const Products &each) { return each.size() < 2; });
    return groups;
  }

  /// One operand of each product, side by side and stored as they are.
  Value stack(graph::Builder &b, const Products &group, unsigned side,
              int64_t axis) {
    const bool isFlipped =
        layoutOf(group[0]->getOperand(side)).strides().value_or(Shape{0})[0] ==
        1;
    const auto flip = [&](Value matrix) {
      return isFlipped ? b.swapAxes(matrix, 0, 1) : matrix;
    };
    const auto parts = llvm::map_to_vector(
        group, [&](MatmulOp each) { return flip(each->getOperand(side)); });
    axis = isFlipped ? 1 - axis : axis;
    ConcatOp &known = stacks[layoutOf(parts[0]).root];
    if (!known || known.getAxis() != axis ||
        !comesBefore(known, &*b.getInsertionPoint()) ||
        !llvm::equal(known.getInputs(), parts, areAlike))
      known = b.concat(parts, axis).getDefiningOp<ConcatOp>();
    return flip(known);
  }

  static void shareOut(graph::Builder &b, Value whole, const Products &group,
                       int64_t axis) {
    whole.setType(typeOf(whole).clone(elementOf(group[0]->getResult(0))));
    int64_t start = 0;
    for (MatmulOp each : group) {
      const int64_t length = shapeOf(each)[axis];
      each.replaceAllUsesWith(b.slice(whole, axis, start, length));
      start += length;
    }
  }

  void joinByWeights(const Products &group) {
    MatmulOp first = group.front();
    for (MatmulOp each : group)
      hoist(each.getRhs(), first);
    graph::Builder b(first);
    shareOut(b, b.matmul(first.getLhs(), stack(b, group, 1, 1)), group, 1);
  }

  void joinGradients(const Products &group) {
    MatmulOp last = group.front();
    const SmallVector<Operation *> earlier(group.begin() + 1, group.end());
    if (!sinkReaders(earlier, last))
      return;
    graph::Builder b(last);
    shareOut(b, b.matmul(stack(b, group, 0, 0), last.getRhs()), group, 0);
  }

  /// The last term takes the addends of all.
  void joinAddends(Value sum) {
    Products terms;
    findTerms(sum, terms);
    if (terms.size() < 2 ||
        !llvm::all_equal(llvm::map_range(
            terms, [](MatmulOp term) { return term.getType(); })))
      return;
    llvm::sort(terms, [](MatmulOp lhs, MatmulOp rhs) {
      return comesBefore(rhs, lhs);
    });
    Products thin;
    for (MatmulOp term : terms) {
      thin.push_back(term.getBias().getDefiningOp<MatmulOp>());
      term.getBiasMutable().clear();
    }
    graph::Builder b(terms[0]);
    const Value lhs = stack(b, thin, 0, 1);
    terms[0].getBiasMutable().assign(b.matmul(lhs, stack(b, thin, 1, 0)));
  }

  Block &block;
  /// By the root of the first part.
  DenseMap<Value, ConcatOp> stacks;
};

struct JoinThinProducts : impl::JoinThinProductsBase<JoinThinProducts> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation()))
      Joiner(*block).run();
  }
};

} // namespace
} // namespace memopt
