// The fused op, and the scalar ops that make up its body.

#include "memopt/Dialect/Graph/Functions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace memopt::graph {

Type scalarTypeOf(Type element) {
  if (isa<FloatType>(element))
    return Float32Type::get(element.getContext());
  return element.isInteger(1) ? element
                              : IntegerType::get(element.getContext(), 64);
}

Value buildScalarConstant(OpBuilder &b, Location location, Number number,
                          Type element) {
  const auto type = RankedTensorType::get({}, scalarTypeOf(element));
  if (element.isUnsignedInteger(64))
    number = bitsOf(roundTo(number, element));
  return arith::ConstantOp::create(
      b, location, makeElements(type, number).getSplatValue<TypedAttr>());
}

/// `name` is as in a FunctionRule.
static Value buildNamed(OpBuilder &b, Location location, StringRef name,
                        ValueRange operands) {
  const StringRef predicate = name.split(' ').second;
  if (const auto onFloats = arith::symbolizeCmpFPredicate(predicate);
      onFloats && operands[0].getType().isF32())
    return arith::CmpFOp::create(b, location, *onFloats, operands[0],
                                 operands[1]);
  if (const auto onIntegers = arith::symbolizeCmpIPredicate(predicate))
    return arith::CmpIOp::create(b, location, *onIntegers, operands[0],
                                 operands[1]);
  if (name == Fp8CodeOp::getOperationName())
    return Fp8CodeOp::create(b, location, b.getI64Type(), operands[0]);
  return b
      .create(location, b.getStringAttr(name), operands,
              operands.back().getType())
      ->getResult(0);
}

Value convertScalar(OpBuilder &b, Value scalar, Type element) {
  const Location location = b.getUnknownLoc();
  const Type from = scalar.getType();
  const Type to = scalarTypeOf(element);
  if (from == to) {
    // Only the rounding is left.
  } else if (to.isInteger(1)) {
    const FunctionRule &differs = ruleOf(Function::Ne);
    const Value zero = buildScalarConstant(b, location, 0, from);
    scalar = buildNamed(b, location,
                        from.isF32() ? differs.floatOp : differs.integerOp,
                        {scalar, zero});
  } else if (from.isF32()) {
    scalar = arith::FPToSIOp::create(b, location, to, scalar);
  } else if (!from.isInteger(1)) {
    scalar = arith::SIToFPOp::create(b, location, to, scalar);
  } else if (to.isF32()) {
    scalar = arith::UIToFPOp::create(b, location, to, scalar);
  } else {
    scalar = arith::ExtUIOp::create(b, location, to, scalar);
  }
  if (element.getIntOrFloatBitWidth() < to.getIntOrFloatBitWidth())
    scalar = RoundOp::create(b, location, to, scalar, element);
  return scalar;
}

/// Narrower unsigned integers are positive in an i64, and need no other op.
static StringRef unsignedFormOf(StringRef name) {
  return llvm::StringSwitch<StringRef>(name)
      .Case("arith.divsi", "arith.divui")
      .Case("arith.remsi", "arith.remui")
      .Case("arith.maxsi", "arith.maxui")
      .Case("arith.minsi", "arith.minui")
      .Case("arith.shrsi", "arith.shrui")
      .Case("arith.cmpi slt", "arith.cmpi ult")
      .Case("arith.cmpi sle", "arith.cmpi ule")
      .Default(name);
}

Value MapOp::buildScalar(OpBuilder &b, ValueRange scalars) {
  const Type element = getType().getElementType();
  const bool isUnsigned = elementOf(getInputs()[0]).isUnsignedInteger(64);
  if (getFunction() == Function::Copy && isUnsigned && isFloat(getResult()))
    return convertScalar(b,
                         arith::UIToFPOp::create(b, b.getUnknownLoc(),
                                                 b.getF32Type(), scalars[0]),
                         element);
  if (getFunction() == Function::Copy)
    return convertScalar(b, scalars[0], element);

  const FunctionRule &rule = ruleOf(getFunction());
  SmallVector<Value> operands;
  if (getFunction() == Function::Select) {
    operands.push_back(convertScalar(b, scalars[0], b.getI1Type()));
    scalars = scalars.drop_front();
  }
  const bool onFloats =
      rule.integerOp.empty() ||
      llvm::is_contained(scalars.getTypes(), Type(b.getF32Type()));
  const Type type = onFloats ? Type(b.getF32Type()) : b.getI64Type();
  for (const Value scalar : scalars)
    operands.push_back(convertScalar(b, scalar, type));
  const StringRef name = onFloats     ? rule.floatOp
                         : isUnsigned ? unsignedFormOf(rule.integerOp)
                                      : rule.integerOp;
  return convertScalar(b, buildNamed(b, b.getUnknownLoc(), name, operands),
                       element);
}

static Value yieldedFor(FusedOp op, Value result) {
  return op.getBody()->getTerminator()->getOperand(
      cast<OpResult>(result).getResultNumber());
}

LogicalResult FusedOp::verifyRegions() {
  const auto holdsScalarsOf = [](TypeRange scalars, ValueRange tensors) {
    return llvm::equal(scalars, llvm::map_range(tensors, [](Value tensor) {
                         return scalarTypeOf(elementOf(tensor));
                       }));
  };
  auto yield = dyn_cast<YieldOp>(getBody()->getTerminator());
  if (!holdsScalarsOf(getBody()->getArgumentTypes(), getInputs()) || !yield ||
      !holdsScalarsOf(yield.getOperandTypes(), getOutputs()))
    return emitOpError("needs one scalar per operand and per result");
  int64_t count = 0;
  if (getRows() <= 0 || getColumns() <= 0 || getParts() <= 0 ||
      getParts() > getRows() ||
      llvm::MulOverflow(getRows(), getColumns(), count))
    return emitOpError("needs positive sizes, and no more parts than rows");

  const auto fits = [&](Value value) {
    return countOf(value) == count || countOf(value) == getRows();
  };
  for (const Value output : getOutputs())
    if (yieldedFor(*this, output).getDefiningOp<ColumnSumOp>()
            ? countOf(output) != getParts() * getColumns()
            : !fits(output))
      return emitOpError("has a result of the wrong size");
  if (!llvm::all_of(getInputs(), fits))
    return emitOpError("needs one element per position or per row");
  return success();
}

bool FusedOp::skipsUnreadResults() { return true; }

bool FusedOp::acceptsLayout(unsigned /*operand*/, const Layout & /*layout*/) {
  return true;
}

bool FusedOp::mayOverwrite(unsigned /*operand*/, Value result) {
  return isPerElement(result);
}

bool FusedOp::isPerElement(Value value) {
  return countOf(value) == getRows() * getColumns() &&
         (value.getDefiningOp() != *this ||
          !yieldedFor(*this, value).getDefiningOp<ColumnSumOp>());
}

FusedOp FusedOp::cloneWithout(OpBuilder &b, ValueRange inputs,
                              const BitVector &dropped) {
  SmallVector<Type> types;
  for (const OpResult output : getOutputs())
    if (!dropped[output.getResultNumber()])
      types.push_back(output.getType());
  auto clone = FusedOp::create(b, getLoc(), types, inputs, getRows(),
                               getColumns(), getParts());
  b.cloneRegionBefore(getScalars(), clone.getScalars(),
                      clone.getScalars().end());
  clone.getBody()->getTerminator()->eraseOperands(dropped);
  eraseDeadOps(*clone.getBody());
  return clone;
}

} // namespace memopt::graph
