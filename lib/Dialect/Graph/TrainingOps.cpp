#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {

static bool areAlike(Value lhs, Value rhs) {
  return shapeOf(lhs) == shapeOf(rhs) && isFloat(lhs) && isFloat(rhs);
}

LogicalResult TapOp::verify() {
  if (getValue().getType() != getType() || !isFloat(getValue()))
    return emitOpError("needs floats of its own type");
  return success();
}

PrecisionRule TapOp::getPrecisionRule() { return PrecisionRule::First; }

LogicalResult CotangentOp::verify() {
  if (!getTap().getDefiningOp<TapOp>() || !areAlike(getTap(), getResult()))
    return emitOpError("needs a tap of its own shape");
  return success();
}

PrecisionRule CotangentOp::getPrecisionRule() { return PrecisionRule::Wide; }

LogicalResult CustomGradientOp::verify() {
  if (!areAlike(getSource(), getGradient()))
    return emitOpError("needs a gradient of its source's shape");
  const auto followsSource = [&](Value value) {
    auto tap = value.getDefiningOp<TapOp>();
    return tap && llvm::is_contained(tap.getSources(), getSource());
  };
  if (getTaps().empty() || !llvm::all_of(getTaps(), followsSource))
    return emitOpError("needs taps that list its source");
  return success();
}

LogicalResult ByModeOp::verify() {
  if (getTraining().getType() != getType() ||
      getEvaluation().getType() != getType())
    return emitOpError("needs operands of its own type");
  return success();
}

void ByModeOp::disableRandomness() { replaceAllUsesWith(getEvaluation()); }

} // namespace memopt::graph
