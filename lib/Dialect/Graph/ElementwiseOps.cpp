#include "memopt/Dialect/Graph/Functions.h"

#include "base/Random.h"

using namespace mlir;

namespace memopt::graph {

LogicalResult MapOp::verify() {
  const FunctionRule &rule = ruleOf(getFunction());
  if (getInputs().size() != rule.arity)
    return emitOpError() << "takes " << rule.arity << " operands";
  for (const Value input : getInputs()) {
    if (shapeOf(input) != getType().getShape())
      return emitOpError("needs operands of the result's shape");
    if (isFloat(input) && rule.floatOp.empty() && !rule.integerOp.empty())
      return emitOpError("takes no floats");
  }
  return success();
}

void MapOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  const Pullback pullback{b, getInputs().front(), getInputs().back(),
                          getResult(), cotangent};
  for (const auto [input, gradient] :
       llvm::zip(getInputs(), ruleOf(getFunction()).gradients))
    if (gradient)
      out.add(input, [&] { return gradient(pullback); });
}

SmallVector<LoopAxis> MapOp::getLoopAxes() {
  return matchingAxes(*this, [](int64_t) { return true; });
}

Value MapOp::decompose(Builder &b) {
  const auto expand = ruleOf(getFunction()).expand;
  return expand ? expand(b, getInputs()[0]) : nullptr;
}

std::optional<Numbers> MapOp::evaluate(ArrayRef<const Numbers *> operands) {
  const FunctionRule &rule = ruleOf(getFunction());
  const Numbers &middle = *operands[std::min<size_t>(1, operands.size() - 1)];
  Numbers numbers(middle.size());
  for (size_t i = 0; i < numbers.size(); ++i)
    numbers[i] =
        rule.evaluate((*operands.front())[i], middle[i], (*operands.back())[i]);
  return numbers;
}

PrecisionRule MapOp::getPrecisionRule() {
  return ruleOf(getFunction()).precision;
}

LogicalResult DropoutOp::verify() {
  if (shapeOf(getInput()) != getType().getShape() ||
      shapeOf(getIndex()) != getType().getShape() || isFloat(getIndex()))
    return emitOpError("needs an input and integer indices of its own shape");
  if (getOrigin() && getOrigin().getType() != getIndex().getType())
    return emitOpError("needs an origin of its indices' type");
  if (!(getRatio() >= 0 && getRatio() < 1))
    return emitOpError("needs a ratio in [0, 1)");
  return success();
}

void DropoutOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getInput(), [&]() -> Value {
    return b.make<DropoutOp>(getType().clone(b.getF32Type()), cotangent,
                             getIndex(), getOrigin(), getRatio(), getStream(),
                             getUnit());
  });
}

SmallVector<LoopAxis> DropoutOp::getLoopAxes() {
  return matchingAxes(*this, [](int64_t) { return true; });
}

Value DropoutOp::decompose(Builder &b) {
  const Value key = b.randomKey(getStream(), getType().getShape());
  const Value index = getOrigin()
                          ? b.add(getIndex(), b.mul(getOrigin(), getUnit()))
                          : getIndex();
  const Value kept =
      b.le(dropThreshold(getRatio()), b.map(Function::Random, {key, index}));
  return b.select(kept, b.mul(getInput(), 1 / (1 - getRatio())), 0);
}

void DropoutOp::disableRandomness() { replaceAllUsesWith(getInput()); }

} // namespace memopt::graph
