// ONNX's linear quantization, to and from whole bytes.

#include "Decompositions.h"

using namespace mlir;

namespace memopt::import {
namespace {

using enum Function;

/// A scale or a zero point, for the whole tensor, an axis or its blocks.
Value spreadOver(const Node &n, int index, ArrayRef<int64_t> shape) {
  graph::Builder &b = n.b;
  if (!n.hasInput(index))
    return b.splat(0, {}, b.getI64Type());
  const Value values = n.input(index);
  if (countOf(values) == 1)
    return b.reshape(values, {});
  const int64_t axis = n.axis(1, std::ssize(shape));
  const int64_t block = n.integer("block_size", 0);
  if (block <= 0) {
    Shape line(shape.size() - axis, 1);
    line[0] = countOf(values);
    return n.broadcast(b.reshape(values, line), shape);
  }
  if (rankOf(values) != std::ssize(shape) ||
      shapeOf(values)[axis] != llvm::divideCeilSigned(shape[axis], block))
    fail("its input '", n.proto.input(index), "' needs a value for each block");
  return n.broadcast(b.gather(values, b.div(b.iota(shape[axis]), block), axis),
                     shape);
}

/// Rounds, adds the zero point and saturates.
Value toLevels(const Node &n, Value scaled, Value zero, Type element) {
  const unsigned bits = element.getIntOrFloatBitWidth();
  if (isa<FloatType>(element) || (bits != 8 && bits != 16))
    fail("it quantizes only to integers of 8 or 16 bits");
  const int least = element.isUnsignedInteger() ? 0 : -(1 << (bits - 1));
  const Value level = n.map(Add, {n.map(RoundEven, scaled), zero});
  return n.b.cast(
      n.b.map(Min, {n.b.map(Max, {level, least}), least + (1 << bits) - 1}),
      element);
}

Value centre(const Node &n, Value levels, Value zero) {
  return n.map(Sub, {n.b.cast(levels, n.b.getI64Type()), zero});
}

Value lowerQuantize(const Node &n) {
  const Value input = n.b.cast(n.input(0), n.b.getF32Type());
  const int64_t asked = n.integer("output_dtype", 0);
  const Type element =
      n.hasInput(2) ? elementOf(n.input(2))
                    : toIrType(asked != 0 ? asked : onnx::TensorProto::UINT8,
                               n.b.getContext());
  n.input(1);
  const Value scaled =
      n.round(n.b.div(input, spreadOver(n, 1, shapeOf(input))));
  return toLevels(n, scaled, spreadOver(n, 2, shapeOf(input)), element);
}

Value lowerDequantize(const Node &n) {
  const ArrayRef<int64_t> shape = shapeOf(n.indexInput(0));
  n.floatInput(1);
  return n.map(Mul, {centre(n, n.input(0), spreadOver(n, 2, shape)),
                     spreadOver(n, 1, shape)});
}

Value lowerDynamicQuantize(const Node &n) {
  graph::Builder &b = n.b;
  const Value input = n.floatInput(0);
  const auto bound = [&](Reduction kind, Function function) {
    const Value extreme = b.reduce(kind, input, axesUpTo(rankOf(input)));
    return b.map(function, {b.reshape(extreme, {}), 0});
  };
  const Value least = bound(Reduction::Min, Min);
  const Value range = b.sub(bound(Reduction::Max, Max), least);
  const Value scale = b.div(b.select(b.eq(range, 0), 1, range), 255);
  const Type byte = toElementType(DType::U8, b.getContext());
  const Value scaled = b.div(n.map(Neg, least), scale);
  const Value zero = toLevels(n, scaled, b.splat(0, {}, byte), byte);
  n.setOutput(1, scale);
  n.setOutput(2, zero);
  return toLevels(n, b.div(input, scale), zero, byte);
}

/// A vector that goes with the left factor has a value for each row.
Value readForRows(const Node &n, int index) {
  const Value values = n.input(index);
  return rankOf(values) == 1 && rankOf(n.input(0)) > 1
             ? insertAxis(n.b, values, 1)
             : values;
}

Value multiplyLevels(const Node &n, int right, int leftZero, int rightZero) {
  Value lhs = n.indexInput(0);
  Value rhs = n.indexInput(right);
  if (n.hasInput(leftZero))
    lhs = centre(n, lhs, readForRows(n, leftZero));
  if (n.hasInput(rightZero))
    rhs = centre(n, rhs, n.input(rightZero));
  return buildMatmul(n.b, lhs, rhs);
}

Value lowerQuantizedMatmul(const Node &n) {
  const Value sums = multiplyLevels(n, 3, 2, 5);
  const Value both = n.round(n.map(Mul, {readForRows(n, 1), n.floatInput(4)}));
  const Value scale = n.round(n.map(Div, {both, n.floatInput(6)}));
  return toLevels(n, n.map(Mul, {sums, scale}), n.input(7),
                  elementOf(n.input(7)));
}

} // namespace

void addQuantizationLowerings(Lowerings &to) {
  to["DequantizeLinear"] = lowerDequantize;
  to["DynamicQuantizeLinear"] = lowerDynamicQuantize;
  to["MatMulInteger"] = [](const Node &n) {
    return n.b.cast(multiplyLevels(n, 1, 2, 3), n.b.getI32Type());
  };
  to["QLinearMatMul"] = lowerQuantizedMatmul;
  to["QuantizeLinear"] = lowerQuantize;
}

} // namespace memopt::import
