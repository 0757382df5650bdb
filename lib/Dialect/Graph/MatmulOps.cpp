#include "memopt/Dialect/Graph/Builder.h"
#include "memopt/Support/Registers.h"

#include "base/Error.h"

using namespace mlir;

namespace memopt::graph {

LogicalResult MatmulOp::verify() {
  const int64_t rank = rankOf(getResult());
  if (rank < 2 || rankOf(getLhs()) != rank || !isFloat(getResult()))
    return emitOpError("needs float operands of one rank, at least 2");
  Shape lhs(getType().getShape());
  Shape rhs = lhs;
  lhs[rank - 1] = rhs[rank - 2] = shapeOf(getLhs()).back();
  if (shapeOf(getLhs()) != ArrayRef(lhs) || shapeOf(getRhs()) != ArrayRef(rhs))
    return emitOpError("multiplies [..., m, k] by [..., k, n] to [..., m, n]");
  if (elementOf(getResult()) != elementOf(getLhs()) &&
      !(isFloat(getLhs()) && elementOf(getResult()).isF32()))
    return emitOpError("gives its factors' type, or f32");
  if (getBias() &&
      (rank != 2 || elementOf(getBias()) != elementOf(getResult()) ||
       shapeOf(getBias()) !=
           getType().getShape().take_back(hasAddend() ? 2 : 1)))
    return emitOpError(
        "takes a bias only for one matrix, of the result's type, "
        "with a value per column or per element");
  return success();
}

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
  return batch.flatten().size() <= 1 && (isDenseAlong(0) || isDenseAlong(1));
}

bool MatmulOp::mayOverwrite(unsigned operand, Value /*result*/) {
  return operand == 2 && hasAddend();
}

/// cuBLASLt takes the best algorithm that fits the cap. It needs much only to
/// split a deep product whose result is too small to fill the chip.
void MatmulOp::specialize(const Target &target) {
  const int64_t partialBytes = countOf(getResult()) * int64_t{sizeof(float)};
  const bool maySplit =
      shapeOf(getLhs()).back() >= 1024 && partialBytes <= 16 * kMiB;
  const int64_t cap = maySplit ? std::min(32 * kMiB, 16 * partialBytes)
                               : std::min(2 * kMiB, partialBytes);
  setWorkspace(target.isGpu() ? cap : 0);
}

int64_t MatmulOp::getWorkspaceBytes() { return getWorkspace(); }

double MatmulOp::getFlops() {
  const auto hasUnalignedRows = [](Value matrix) {
    const std::optional<Shape> strides = layoutOf(matrix).strides();
    return strides && std::max(strides->back(), strides->end()[-2]) % 8 != 0;
  };
  // The fast kernels for 16 bits need rows that start at multiples of 16 bytes.
  const bool isSlow =
      !elementOf(getLhs()).isF32() &&
      (hasUnalignedRows(getLhs()) || hasUnalignedRows(getRhs()) ||
       hasUnalignedRows(getResult()));
  return (isSlow ? 2.7 : 1.0) * 2.0 *
         static_cast<double>(countOf(getResult())) *
         static_cast<double>(shapeOf(getLhs()).back());
}

} // namespace memopt::graph
