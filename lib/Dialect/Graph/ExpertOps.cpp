#include "kernels/experts/Contract.h"
#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {
namespace {

/// Rows are dense, and weights along either axis. Tensor cores load 16 bytes at
/// a time.
bool acceptsFactor(const Layout &layout, bool isWeight, bool isTiled) {
  const std::optional<Shape> strides = layout.strides();
  if (!strides || strides->size() != 3)
    return layout.isDense() && (!isTiled || layout.offsetDivisor() % 16 == 0);
  const int64_t dense = isWeight && (*strides)[1] == 1 ? 1 : 2;
  if ((*strides)[dense] != 1 && !layout.axes[dense].empty())
    return false;
  return !isTiled || (layout.offsetDivisor() % 8 == 0 &&
                      llvm::all_of(llvm::seq<int64_t>(3), [&](int64_t axis) {
                        return axis == dense || (*strides)[axis] % 8 == 0;
                      }));
}

} // namespace

void ExpertMatmulOp::build(OpBuilder &b, OperationState &state, Value lhs,
                           Value rhs, Value choices, Value bias) {
  Shape shape(shapeOf(lhs));
  shape.back() = shapeOf(rhs).back();
  build(b, state, typeOf(lhs).clone(shape), lhs, rhs, choices, bias, Value(),
        Value(), b.getI64IntegerAttr(shapeOf(rhs)[0]), nullptr, nullptr,
        nullptr, nullptr, nullptr, nullptr, nullptr);
}

void ExpertMatmulOp::differentiate(Builder &b, Value cotangent,
                                   Cotangents &out) {
  if (getEncoding() || getThinLhs()) {
    for (const Value operand : getOperands())
      out.refuse(operand, "operand, now that it is joined with others");
    return;
  }
  const Value narrow = b.cast(cotangent, elementOf(getLhs()));
  if (getBias())
    out.add(getBias(), [&]() -> Value {
      // A negative index would count from the end.
      const Value entries =
          b.select(b.lt(getChoices(), 0), getExperts(), getChoices());
      return b.make<ScatterAddOp>(getBias().getType().clone(b.getF32Type()),
                                  narrow, entries, 0, -1);
    });
  // As for a product, the gradient is laid out as its weight, and comes first.
  out.add(getRhs(), [&]() -> Value {
    const auto sumOuter = [&](Value lhs, Value rhs) -> Value {
      return b.make<ExpertOuterOp>(
          typeOf(lhs).clone({getExperts(), shapeOf(lhs)[2], shapeOf(rhs)[2]}),
          lhs, rhs, getChoices(), getExperts());
    };
    const std::optional<Shape> strides = layoutOf(getRhs()).strides();
    return strides && (*strides)[1] < (*strides)[2]
               ? b.swapAxes(sumOuter(narrow, getLhs()), 1, 2)
               : sumOuter(getLhs(), narrow);
  });
  out.add(getLhs(), [&]() -> Value {
    return b.make<ExpertMatmulOp>(narrow, b.swapAxes(getRhs(), 1, 2),
                                  getChoices());
  });
}

PrecisionRule ExpertMatmulOp::getPrecisionRule() {
  return PrecisionRule::Narrow;
}

SmallVector<LoopAxis> ExpertMatmulOp::getLoopAxes() {
  LoopAxis tokens{{0, LoopAxis::kNone, 0}, {0}, shapeOf(getLhs())[0]};
  if (getBias())
    tokens.operands.push_back(LoopAxis::kNone);
  if (getThinLhs())
    tokens.operands.append({0, LoopAxis::kNone});
  return {tokens};
}

bool ExpertMatmulOp::acceptsLayout(unsigned operand, const Layout &layout) {
  if (operand == ExpertsForm::kChoices)
    return layout.isDense();
  const bool isWeight = operand == ExpertsForm::kRhs ||
                        (getThinRhs() && operand + 1 == getNumOperands());
  return acceptsFactor(layout, isWeight, getMmaDepth() > 0);
}

SmallVector<LoopAxis> ExpertOuterOp::getLoopAxes() {
  return {{{0, 0, 0}, {LoopAxis::kNone}, shapeOf(getLhs())[0]}};
}

bool ExpertOuterOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return operand == ExpertsForm::kChoices
             ? layout.isDense()
             : acceptsFactor(layout, /*isWeight=*/false, getMmaDepth() > 0);
}

} // namespace memopt::graph
