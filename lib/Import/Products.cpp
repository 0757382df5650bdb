// Matrix products, and ONNX's Attention as the primitives that raising knows.

#include "Node.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// NumPy's matrix product.
Value buildMatmul(graph::Builder &b, Value lhs, Value rhs) {
  const ArrayRef<int64_t> left = shapeOf(lhs);
  const ArrayRef<int64_t> right = shapeOf(rhs);
  if (left.empty() || right.empty() ||
      left.back() != right.take_back(2).front())
    fail("cannot multiply ", describeShape(left), " by ", describeShape(right));
  const int64_t depth = left.back();

  // One matrix on the right makes one large product, and one gradient.
  if (right.size() <= 2) {
    Shape shape(left.drop_back());
    llvm::append_range(shape, right.drop_front());
    const Value rows = b.reshape(lhs, {countOf(lhs) / depth, depth});
    return b.reshape(
        b.matmul(rows, b.reshape(rhs, {depth, countOf(rhs) / depth})), shape);
  }
  if (left.size() == 1) {
    const Value product = buildMatmul(b, b.reshape(lhs, {1, depth}), rhs);
    Shape shape(shapeOf(product));
    shape.erase(shape.end() - 2);
    return b.reshape(product, shape);
  }
  const Shape batch = broadcastOrFail(left.drop_back(2), right.drop_back(2));
  const auto overBatch = [&](Value matrices) {
    Shape shape = batch;
    llvm::append_range(shape, shapeOf(matrices).take_back(2));
    return b.broadcast(matrices, shape);
  };
  lhs = overBatch(lhs);
  return b.matmul(lhs, overBatch(rhs));
}

Value lowerGemm(const Node &n) {
  const auto operand = [&](int index, StringRef transposed) {
    const Value matrix = n.floatInput(index);
    if (rankOf(matrix) != 2)
      fail("its input '", n.proto.input(index), "' must be a matrix");
    return n.integer(transposed, 0) ? n.b.swapAxes(matrix, 0, 1) : matrix;
  };
  const Value lhs = operand(0, "transA");
  const Value product =
      n.b.mul(buildMatmul(n.b, lhs, operand(1, "transB")), n.real("alpha", 1));
  if (!n.hasInput(2))
    return product;
  const Value addend = n.b.mul(n.floatInput(2), n.real("beta", 1));
  return n.b.add(product, n.broadcast(addend, shapeOf(product)));
}

/// An input of Attention as [batch, head, position, feature].
Value splitHeads(const Node &n, int index, StringRef headCount) {
  const Value input = n.floatInput(index);
  if (rankOf(input) == 4)
    return input;
  const ArrayRef<int64_t> shape = shapeOf(input);
  const int64_t heads = n.integer(headCount, 0);
  if (shape.size() != 3 || heads <= 0 || shape[2] % heads != 0)
    fail("it needs inputs of four axes, or of three with the numbers of heads");
  return n.b.swapAxes(
      n.b.reshape(input, {shape[0], shape[1], heads, shape[2] / heads}), 1, 2);
}

Value repeatHeads(const Node &n, Value input, int64_t heads) {
  const ArrayRef<int64_t> s = shapeOf(input);
  if (heads % s[1] != 0)
    fail(s[1], " heads of keys do not divide ", heads, " heads of queries");
  const Value apart = n.b.reshape(input, {s[0], s[1], 1, s[2], s[3]});
  return n.b.reshape(
      n.b.broadcast(apart, {s[0], s[1], heads / s[1], s[2], s[3]}),
      {s[0], heads, s[2], s[3]});
}

Value lowerAttention(const Node &n) {
  if (n.hasInput(4) || n.hasInput(5) || n.hasInput(6))
    fail("a cache of keys and values is not supported; export with "
         "use_cache=False");
  graph::Builder &b = n.b;
  const Value query = splitHeads(n, 0, "q_num_heads");
  const int64_t heads = shapeOf(query)[1];
  const Value key = repeatHeads(n, splitHeads(n, 1, "kv_num_heads"), heads);
  const Value value = repeatHeads(n, splitHeads(n, 2, "kv_num_heads"), heads);

  const double scale = n.real("scale", 1 / std::sqrt(shapeOf(query)[3]));
  Value scores = b.mul(buildMatmul(b, query, b.swapAxes(key, 2, 3)), scale);
  if (const double cap = n.real("softcap", 0); cap > 0)
    scores = b.mul(b.map(Function::Tanh, {b.div(scores, cap)}), cap);
  if (n.hasInput(3)) {
    const Value mask = n.broadcast(n.input(3), shapeOf(scores));
    scores = elementOf(mask).isInteger(1) ? b.select(mask, scores, -HUGE_VAL)
                                          : b.add(scores, mask);
  }
  if (n.integer("is_causal", 0)) {
    const Value keys = b.positions(shapeOf(scores), 3);
    scores = b.select(b.le(keys, b.positions(shapeOf(scores), 2)), scores,
                      -HUGE_VAL);
  }
  const Value weights = b.make<graph::SoftmaxOp>(scores.getType(), scores);
  const Value output =
      buildMatmul(b, b.select(b.ne(weights, weights), 0, weights), value);
  if (rankOf(n.input(0)) == 4)
    return output;
  const ArrayRef<int64_t> s = shapeOf(output);
  return b.reshape(b.swapAxes(output, 1, 2), {s[0], s[2], s[1] * s[3]});
}

} // namespace

void addProductLowerings(Lowerings &to) {
  to["Attention"] = lowerAttention;
  to["Gemm"] = lowerGemm;
  to["MatMul"] = [](const Node &n) {
    return buildMatmul(n.b, n.floatInput(0), n.floatInput(1));
  };
}

} // namespace memopt::import
