// The rules of attention and of its gradient, which share most of them.

#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {
namespace {

/// The bias and the lists, which have their heads before their positions.
template <typename Op>
bool isPattern(Op op, unsigned operand) {
  const Value value = op->getOperand(operand);
  return value == op.getBlocks() ||
         (op.getBias() && op.getBiasMutable()[0].getOperandNumber() == operand);
}

template <typename Op>
SmallVector<LoopAxis> attentionAxes(Op op) {
  const auto headAxis = [&](Value value) -> int64_t {
    return rankOf(value) == 4 ? 2 : 1;
  };
  LoopAxis heads{llvm::map_to_vector<4>(op->getOperands(), headAxis),
                 llvm::map_to_vector<4>(op->getResults(), headAxis),
                 shapeOf(op.getValue())[2]};
  for (const unsigned operand : llvm::seq(op->getNumOperands()))
    if (isPattern(op, operand))
      heads.operands[operand] = 1;
  auto axes = matchingAxes(op, [](int64_t axis) { return axis == 0; });
  axes.push_back(heads);
  return axes;
}

template <typename Op>
bool acceptsAttentionLayout(Op op, unsigned operand, const Layout &layout) {
  const std::optional<Shape> strides = layout.strides();
  if (!strides || strides->size() != 4)
    return strides && layout.isDense();
  if (shapeOf(op->getOperand(operand))[3] > 1 && strides->back() != 1)
    return false;
  const bool isBias = isPattern(op, operand);
  if (!op.getCudnn() && (!op.getTiled() || isBias))
    return true;
  // Both load 16 bytes at a time, and cuDNN repeats nothing but a bias.
  for (int64_t axis = 0; axis < 3; ++axis)
    if ((*strides)[axis] % 8 != 0 ||
        (!isBias && !layout.axes[axis].empty() && !layout.variesAlong(axis)))
      return false;
  return layout.offsetDivisor() % 8 == 0;
}

} // namespace

void AttentionOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  if (getBias())
    out.refuse(getBias(), "bias");
  const ValueRange tensors = getOperands().take_front(3);
  auto gradient = b.make<AttentionGradOp>(
      tensors.getTypes(), getQuery(), getKey(), getValue(), getOutput(),
      getLogSumExp(), b.cast(cotangent, elementOf(getOutput())), getBias(),
      getRandomKeys(), getBlocks(), getScale(), getCausal(), getDropout());
  for (const StringAttr name : {getWindowAttrName(), getBlockSizeAttrName()})
    if (const Attribute size = (*this)->getAttr(name))
      gradient->setAttr(name, size);
  for (const auto [tensor, result] : llvm::zip(tensors, gradient.getResults()))
    out.add(tensor, [&]() -> Value { return result; });
}

void AttentionOp::disableRandomness() {
  getRandomKeysMutable().clear();
  setDropout(0);
  if (!getBlocks() || getRandomBlocks() == 0)
    return;
  Builder b(*this);
  const Value lists = getBlocks();
  const Value isRandom = b.le(shapeOf(lists)[3] - getRandomBlocks(),
                              b.positions(shapeOf(lists), 3));
  const Value first = b.map(Function::Min, {lists, 0});
  getBlocksMutable().assign(b.select(isRandom, first, lists));
  removeRandomBlocksAttr();
}

PrecisionRule AttentionOp::getPrecisionRule() { return PrecisionRule::Narrow; }

SmallVector<LoopAxis> AttentionOp::getLoopAxes() {
  return attentionAxes(*this);
}

bool AttentionOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return acceptsAttentionLayout(*this, operand, layout);
}

SmallVector<LoopAxis> AttentionGradOp::getLoopAxes() {
  return attentionAxes(*this);
}

bool AttentionGradOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return acceptsAttentionLayout(*this, operand, layout);
}

} // namespace memopt::graph
