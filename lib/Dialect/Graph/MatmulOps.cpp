#include "base/Error.h"
#include "kernels/fused/Registers.h"
#include "memopt/Dialect/Graph/Builder.h"
#include "memopt/Support/Target.h"

using namespace mlir;

namespace memopt::graph {

Value MatmulOp::buildSumWith(Builder &b, MatmulOp thin) {
  if (rankOf(getResult()) != 2 || getType() != thin.getType() || hasAddend() ||
      thin.getBias() || 4 * thin.getDepth() > getDepth())
    return nullptr;
  const Value addend = getBias()
                           ? b.matmul(thin.getLhs(), thin.getRhs(), getBias())
                           : thin.getResult();
  return b.matmul(getLhs(), getRhs(), addend);
}

/// lhs * rhs, stored the way `like` is. A gradient that is laid out as its
/// weight lets the optimizer read both in order.
static Value multiplyLike(Builder &b, Value lhs, Value rhs, Value like) {
  const int64_t last = rankOf(like) - 1;
  const auto flip = [&](Value matrix) {
    return b.swapAxes(matrix, last - 1, last);
  };
  const std::optional<Shape> strides = layoutOf(like).strides();
  if (!strides || (*strides)[last - 1] != 1 || (*strides)[last] <= 1)
    return b.matmul(lhs, rhs);
  const Value first = flip(rhs);
  return flip(b.matmul(first, flip(lhs)));
}

void MatmulOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  const int64_t last = rankOf(getResult()) - 1;
  const Value narrow = b.cast(cotangent, elementOf(getLhs()));
  if (hasAddend())
    out.add(getBias(), [&] { return narrow; });
  else if (getBias())
    out.add(getBias(), [&] {
      // A kernel over rows this long cannot sum columns too, so it would store
      // the cotangent in f32 for that sum alone.
      const bool isLong = shapeOf(cotangent).back() > kMostColumnsInRegisters;
      return b.reshape(b.reduce(Reduction::Sum, isLong ? narrow : cotangent, 0),
                       shapeOf(getBias()));
    });
  // The weight's gradient comes first, since it frees the saved activation.
  out.add(getRhs(), [&] {
    return multiplyLike(b, b.swapAxes(getLhs(), last - 1, last), narrow,
                        getRhs());
  });
  out.add(getLhs(), [&] {
    return multiplyLike(b, narrow, b.swapAxes(getRhs(), last - 1, last),
                        getLhs());
  });
}

/// An outer product sums nothing, so its readers can compute it for themselves.
Value MatmulOp::decompose(Builder &b) {
  if (getDepth() != 1)
    return nullptr;
  const auto widen = [&](Value operand) {
    return b.cast(b.broadcast(operand, getType().getShape()), b.getF32Type());
  };
  const Value left = widen(getLhs());
  const Value product = b.mul(left, widen(getRhs()));
  return getBias() ? b.add(product, widen(getBias())) : product;
}

SmallVector<LoopAxis> MatmulOp::getLoopAxes() {
  constexpr int64_t kNone = LoopAxis::kNone;
  const int64_t column = rankOf(getResult()) - 1;
  const int64_t row = column - 1;
  auto axes = matchingAxes(*this, [](int64_t) { return true; });
  axes[row].operands = {row, kNone};
  axes[column].operands = {kNone, column};
  if (getBias()) {
    axes[row].operands.push_back(hasAddend() ? row : kNone);
    axes[column].operands.push_back(hasAddend() ? column : 0);
  } else {
    axes.push_back({{column, row}, {kNone}, shapeOf(getLhs()).back()});
  }
  return axes;
}

PrecisionRule MatmulOp::getPrecisionRule() { return PrecisionRule::Narrow; }

/// A BLAS takes one stride for the batch, and dense rows or dense columns.
bool MatmulOp::acceptsLayout(unsigned operand, const Layout &layout) {
  const std::optional<Shape> strides = layout.strides();
  if (operand == 2 || !strides)
    return layout.isDense() && (operand < 2 || layout.offsetDivisor() == 0);
  Layout batch = layout;
  batch.axes.pop_back_n(2);
  const ArrayRef<int64_t> sizes = shapeOf(getOperand(operand)).take_back(2);
  const ArrayRef<int64_t> steps = ArrayRef(*strides).take_back(2);
  const auto isDenseAlong = [&](int inner) {
    return (sizes[inner] == 1 || steps[inner] == 1) &&
           (sizes[1 - inner] == 1 || steps[1 - inner] >= sizes[inner]);
  };
  const Factors matrices = batch.flatten();
  // On sm_120, cuBLAS 13.1 reads past a small matrix that a batch repeats.
  if (matrices.size() == 1 && matrices[0].size > 1 && matrices[0].stride == 0 &&
      productOf(sizes) <= kMiB &&
      Target::of((*this)->getParentOfType<ModuleOp>()).architecture / 10 == 12)
    return false;
  return matrices.size() <= 1 && (isDenseAlong(0) || isDenseAlong(1));
}

bool MatmulOp::mayOverwrite(unsigned operand, Value /*result*/) {
  return operand == 2 && hasAddend();
}

bool ThinPairOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return operand == 1 ? layout.strides().has_value() : hasAlignedRows(layout);
}

int64_t ThinPairOp::getLaunches() { return 2; }

} // namespace memopt::graph
