#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "kernels/fp8/Contract.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_ROUNDPRODUCTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// A loop over heads may leave a part that is no multiple of the run.
Value padToRun(graph::Builder &b, Value matrix, int64_t axis) {
  const int64_t size = shapeOf(matrix)[axis];
  const int64_t missing = ceilDiv(size, kFp8Run) * kFp8Run - size;
  return missing > 0 ? b.pad(matrix, axis, 0, missing, 0) : matrix;
}

/// The codes of [columns, depth], for a weight of [depth, columns].
RoundWeightOp roundWeight(graph::Builder &b, Value weight) {
  const Layout layout = layoutOf(weight);
  const int64_t depth = shapeOf(weight)[0];
  const int64_t columns = shapeOf(weight)[1];
  const bool isTransposed = layout.strides().value_or(Shape{1}).front() != 1;
  const Value stored = isTransposed ? weight : b.swapAxes(weight, 0, 1);
  auto rounded = b.make<RoundWeightOp>(
      graph::Builder::tensor({columns, depth}, b.getIntegerType(8, false)),
      graph::Builder::tensor(1, b.getF32Type()), stored,
      graph::Encoding::Plain);
  rounded.setTransposed(isTransposed);
  if (auto expanded = layout.root.getDefiningOp<DequantizeOp>();
      expanded && shapeOf(stored) == shapeOf(expanded) &&
      layoutOf(stored).coversRoot()) {
    rounded.getStoredMutable().assign(expanded.getStored());
    rounded.setEncoding(expanded.getEncoding());
    rounded.setGroupingAttr(expanded.getGroupingAttr());
  }
  return rounded;
}

struct RoundedRows {
  Value codes;
  Value scales;
};

RoundedRows roundRows(graph::Builder b, Value matrix) {
  matrix = padToRun(b, matrix, 1);
  // Before any product reads it, so that the kernel which makes it can round.
  if (auto maker = sourceOf(matrix).getDefiningOp<MapOp>();
      maker && maker->getBlock() == b.getBlock() &&
      layoutOf(matrix).coversRoot()) {
    b.setInsertionPointAfter(maker);
    matrix = b.replayViews(matrix, maker);
  }
  // Absolute values would be stored if that kernel cannot reduce these rows.
  const Value highest = b.reduceRows(Reduction::Max, matrix);
  const Value lowest = b.reduceRows(Reduction::Min, matrix);
  const Value scales =
      b.map(Function::Fp8Scale,
            {b.map(Function::Max, {highest, b.map(Function::Neg, {lowest})})});
  const Value scaled = b.mul(matrix, b.div(1, scales));
  return {b.make<MapOp>(typeOf(matrix).clone(b.getIntegerType(8, false)),
                        Function::Fp8Code, ValueRange{scaled}),
          scales};
}

/// What a product stands for: `unscaled * scales + bias`, all of one shape.
struct Unscaled {
  Value unscaled;
  Value scales;
  Value bias;
};

class Rounder {
public:
  void rewrite(Operation *op) {
    graph::Builder b(op);
    // The scaled product would be stored if its readers shared it.
    if (isa<MapOp, ReduceOp>(op))
      for (OpOperand &operand : op->getOpOperands())
        if (const auto found = products.find(sourceOf(operand.get()));
            found != products.end())
          operand.set(combine(b, found->second, operand.get()));
    if (auto product = dyn_cast<MatmulOp>(op); product && product.getFp8())
      round(b, product);
  }

private:
  static Value combine(graph::Builder &b, const Unscaled &parts, Value view) {
    const Value unscaled = b.replayViews(view, parts.unscaled);
    const Value scaled = b.mul(unscaled, b.replayViews(view, parts.scales));
    return b.cast(parts.bias ? b.add(scaled, b.replayViews(view, parts.bias))
                             : scaled,
                  elementOf(view));
  }

  RoundedRows roundOnce(graph::Builder &b, Value lhs) {
    auto &known = rows[layoutOf(lhs).root];
    for (auto &[other, rounded] : known)
      if (areAlike(other, lhs))
        return rounded;
    return known.emplace_back(lhs, roundRows(b, lhs)).second;
  }

  void round(graph::Builder &b, MatmulOp product) {
    const ArrayRef<int64_t> shape = shapeOf(product);
    const RoundedRows lhs = roundOnce(b, product.getLhs());
    Value bias = product.getBias();
    Value addend;
    // An adapter's product stays the addend, scaled on its thin side.
    if (auto thin = bias ? bias.getDefiningOp<MatmulOp>() : nullptr;
        thin && bias.hasOneUse() && elementOf(bias).isBF16() &&
        shape[1] % kFp8Run == 0) {
      const Value scaled = b.div(thin.getLhs(), lhs.scales);
      addend = b.matmul(b.cast(scaled, b.getBF16Type()), thin.getRhs());
      bias = thin.getBias();
    }
    RoundWeightOp rhs =
        roundWeight(b, padToRun(b, padToRun(b, product.getRhs(), 0), 1));
    const Value padded = b.make<Fp8MatmulOp>(
        graph::Builder::tensor({shape[0], shapeOf(rhs.getCodes())[0]},
                               b.getBF16Type()),
        lhs.codes, rhs.getCodes(), rhs.getScale(), addend);
    const Unscaled parts{b.slice(padded, 1, 0, shape[1]),
                         b.broadcast(lhs.scales, shape),
                         bias ? b.broadcast(bias, shape) : nullptr};
    const Value shared = combine(b, parts, product);
    product.replaceAllUsesWith(shared);
    products[shared] = parts;
  }

  DenseMap<Value, Unscaled> products;
  /// The rounded views of each value, which the products by Q, K and V share.
  DenseMap<Value, SmallVector<std::pair<Value, RoundedRows>>> rows;
};

struct RoundProducts : impl::RoundProductsBase<RoundProducts> {
  void runOnOperation() override {
    for (Block *block : blocksOf(getOperation())) {
      if (llvm::none_of(block->getOps<MatmulOp>(),
                        std::mem_fn(&MatmulOp::getFp8)))
        continue;
      Rounder rounder;
      for (Operation &op : *block)
        rounder.rewrite(&op);
      eraseDeadOps(*block);
    }
  }
};

} // namespace
} // namespace memopt
