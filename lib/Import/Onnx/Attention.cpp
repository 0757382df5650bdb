// ONNX's attention ops, as the primitives that raising knows.

#include "Decompositions.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// An input as [batch, head, position, feature].
Value readHeads(const Node &n, int index, StringRef headCount) {
  const Value input = n.floatInput(index);
  return rankOf(input) == 4 ? input
                            : splitHeads(n.b, input, n.integer(headCount, 0));
}

/// The keys or the values, after those of the cache.
Value readCached(const Node &n, int index) {
  Value present = readHeads(n, index, "kv_num_heads");
  if (n.hasInput(index + 3) && n.inputOrEmpty(index + 3)) {
    const Value past = n.floatInput(index + 3);
    const ArrayRef<int64_t> s = shapeOf(present);
    if (rankOf(past) != 4 ||
        shapeOf(past) != ArrayRef<int64_t>{s[0], s[1], shapeOf(past)[2], s[3]})
      fail("a cache of shape ", describeShape(shapeOf(past)), " cannot take ",
           describeShape(s));
    present = n.b.concat({past, present}, 2);
  }
  n.setOutput(index, present);
  return present;
}

Value buildScores(const Node &n, Value query, Value key) {
  graph::Builder &b = n.b;
  const double scale = n.real("scale", 1 / std::sqrt(shapeOf(query)[3]));
  if (!n.rounds() || scale < 0)
    return b.mul(buildMatmul(b, query, b.swapAxes(key, 2, 3)), scale);
  // ONNX scales both factors, lest a 16-bit product overflow.
  const Value root = n.round(b.splat(std::sqrt(scale), {}, b.getF32Type()));
  query = n.round(b.mul(query, root));
  return n.round(
      buildMatmul(b, query, b.swapAxes(n.round(b.mul(key, root)), 2, 3)));
}

Value applyMask(const Node &n, Value scores) {
  Value mask = n.input(3);
  const bool selects = elementOf(mask).isInteger(1);
  // A short mask hides the keys beyond it.
  if (rankOf(mask) > 0 && (shapeOf(mask).back() > 1 || n.opset() >= 24))
    mask = n.b.pad(mask, rankOf(mask) - 1, 0,
                   shapeOf(scores)[3] - shapeOf(mask).back(),
                   selects ? 0 : -HUGE_VALL);
  mask = n.broadcast(mask, shapeOf(scores));
  return selects ? n.b.select(mask, scores, -HUGE_VAL)
                 : n.round(n.b.add(scores, mask));
}

/// Causality, windows, and the lengths of a cache that is kept outside.
Value hideByPosition(const Node &n, Value scores, int64_t cached) {
  graph::Builder &b = n.b;
  const ArrayRef<int64_t> shape = shapeOf(scores);
  const auto keep = [&](Value lower, Value upper) {
    scores = b.select(b.le(lower, upper), scores, -HUGE_VAL);
  };
  const Value keys = b.positions(shape, 3);
  Value queries = b.add(b.positions(shape, 2), cached);
  if (n.hasInput(6)) {
    const Value lengths =
        b.reshape(n.broadcast(n.indexInput(6), shape[0]), {shape[0], 1, 1, 1});
    queries = b.add(queries, b.sub(lengths, shape[2]));
    keep(keys, b.sub(lengths, 1));
  }
  if (n.integer("is_causal", 0))
    keep(keys, queries);
  if (const int64_t reach = n.integer("left_window_size", -1); reach >= 0)
    keep(b.sub(queries, reach), keys);
  if (const int64_t reach = n.integer("right_window_size", -1); reach >= 0)
    keep(b.sub(keys, reach), queries);
  return scores;
}

Value lowerAttention(const Node &n) {
  graph::Builder &b = n.b;
  const Value query = readHeads(n, 0, "q_num_heads");
  const int64_t heads = shapeOf(query)[1];
  const Value key = repeatHeads(b, readCached(n, 1), heads);
  const Value value = repeatHeads(b, readCached(n, 2), heads);

  const Value raw = buildScores(n, query, key);
  Value capped = raw;
  if (const double cap = n.real("softcap", 0); cap > 0)
    capped = n.round(
        b.mul(n.round(n.map(Function::Tanh, n.round(b.div(raw, cap)))), cap));
  const int64_t cached = shapeOf(key)[2] - shapeOf(n.input(1)).end()[-2];
  const Value scores =
      hideByPosition(n, n.hasInput(3) ? applyMask(n, capped) : capped, cached);
  const int64_t precision = n.integer("softmax_precision", 0);
  Value weights =
      n.rounds() && (precision == 0 || toDType(precision) == n.declaredFloat())
          ? buildRoundedSoftmax(n, scores, 3)
          : n.round(buildSoftmax(b, scores, 3, /*log=*/false));
  weights = b.select(b.ne(weights, weights), 0, weights);

  const std::array stages = {raw, capped, scores, weights};
  const int64_t stage = n.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages))
    fail("its qk_matmul_output_mode must be 0 to 3");
  n.setOutput(3, stages[stage]);
  const Value output = buildMatmul(b, weights, value);
  return rankOf(n.input(0)) == 4 ? output : joinHeads(b, output);
}

Value applyModifier(const Node &n, StringRef name, Value value) {
  const onnx::AttributeProto *modifier = n.attribute(name);
  if (!modifier)
    return value;
  const SmallVector<Value> results =
      lowerSubgraph(n.scope, modifier->g(), value);
  if (results.size() != 1 || !results[0] ||
      results[0].getType() != value.getType())
    fail("its ", name.str(), " must give one tensor like its input");
  return results[0];
}

Value lowerFlexAttention(const Node &n) {
  graph::Builder &b = n.b;
  const Value query = readHeads(n, 0, "q_num_heads");
  const int64_t heads = shapeOf(query)[1];
  const Value key = repeatHeads(b, readHeads(n, 1, "kv_num_heads"), heads);
  const Value value = repeatHeads(b, readHeads(n, 2, "kv_num_heads"), heads);
  const Value scores =
      applyModifier(n, "score_mod", buildScores(n, query, key));
  const Value weights = buildSoftmax(b, scores, 3, /*log=*/false);
  return buildMatmul(b, applyModifier(n, "prob_mod", weights), value);
}

/// A table of cosines or sines as [batch, 1, position, pair].
Value readAngles(const Node &n, int index, const Shape &shape) {
  Value table = n.floatInput(index);
  if (n.hasInput(3) && rankOf(table) == 2)
    table = n.b.gather(table, n.indexInput(3), 0);
  return insertAxis(n.b, n.broadcast(table, shape), 1);
}

Value lowerRotaryEmbedding(const Node &n) {
  graph::Builder &b = n.b;
  const Value input = readHeads(n, 0, "num_heads");
  const ArrayRef<int64_t> s = shapeOf(input);
  const int64_t asked = n.integer("rotary_embedding_dim", 0);
  const int64_t width = asked == 0 ? s[3] : asked;
  if (width < 0 || width > s[3] || width % 2 != 0)
    fail("it cannot rotate ", width, " of ", s[3], " features in pairs");
  const int64_t pairs = width / 2;
  const Shape shape = {s[0], s[1], s[2], width};
  // The op pairs the two halves, so neighbours are moved there and back.
  const auto regroup = [&](Value value, int64_t outer) {
    if (!n.integer("interleaved", 0))
      return value;
    const Value apart =
        b.reshape(value, {s[0], s[1], s[2], outer, width / outer});
    return b.reshape(b.swapAxes(apart, 3, 4), shape);
  };
  const auto angles = [&](int index) {
    const Value table =
        insertAxis(b, readAngles(n, index, {s[0], s[2], pairs}), 3);
    return b.reshape(b.broadcast(table, {s[0], s[1], s[2], 2, pairs}), shape);
  };
  const Value halves = regroup(b.slice(input, 3, 0, width), pairs);
  const Value cosines = angles(1);
  Value result = regroup(
      b.make<graph::RotaryOp>(halves.getType(), halves, cosines, angles(2)), 2);
  if (width < s[3])
    result = b.concat({result, b.slice(input, 3, width, s[3] - width)}, 3);
  return rankOf(n.input(0)) == 4 ? result : joinHeads(b, result);
}

} // namespace

Value splitHeads(graph::Builder &b, Value input, int64_t heads) {
  const ArrayRef<int64_t> shape = shapeOf(input);
  if (shape.size() != 3 || heads <= 0 || shape[2] % heads != 0)
    fail("the shape ", describeShape(shape), " does not divide into ", heads,
         " heads");
  return b.swapAxes(
      b.reshape(input, {shape[0], shape[1], heads, shape[2] / heads}), 1, 2);
}

Value joinHeads(graph::Builder &b, Value input) {
  const ArrayRef<int64_t> s = shapeOf(input);
  return b.reshape(b.swapAxes(input, 1, 2), {s[0], s[2], s[1] * s[3]});
}

Value repeatHeads(graph::Builder &b, Value input, int64_t heads) {
  const ArrayRef<int64_t> s = shapeOf(input);
  if (heads % s[1] != 0)
    fail(s[1], " heads of keys do not divide ", heads, " heads of queries");
  const Value apart = b.reshape(input, {s[0], s[1], 1, s[2], s[3]});
  return b.reshape(b.broadcast(apart, {s[0], s[1], heads / s[1], s[2], s[3]}),
                   {s[0], heads, s[2], s[3]});
}

void addAttentionLowerings(Lowerings &to) {
  to["Attention"] = lowerAttention;
  to["RotaryEmbedding"] = lowerRotaryEmbedding;
  to["ai.onnx.preview.FlexAttention"] = lowerFlexAttention;
}

} // namespace memopt::import
