// The layers of linear attention, which carry a state along the sequence.

#include "Decompositions.h"

#include "kernels/causal_convolution/Contract.h"
#include "kernels/linear_attention/Contract.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// Each position, or tap, becomes ops of its own.
constexpr int64_t kMostSteps = 512;

/// The operands of linear attention. The decay is a logarithm.
struct Recurrence {
  Value query, key, value, decay, rate, state;
  bool isDelta = false;
};

/// From tensors of [batch, position, head, feature].
graph::LinearAttentionOp
buildLinearAttention(graph::Builder &b, const Recurrence &r, double scale) {
  return b.make<graph::LinearAttentionOp>(r.value.getType(), r.state.getType(),
                                          r.query, r.key, r.value, r.decay,
                                          r.rate, r.state, scale, r.isDelta);
}

/// From tensors of [batch, head, position, feature]. Each head of queries gets
/// a state of its own.
Value buildByChunks(const Node &n, Recurrence r, double scale) {
  graph::Builder &b = n.b;
  const Shape states(shapeOf(r.state));
  const int64_t heads = shapeOf(r.query)[1];
  for (Value *tensor : {&r.query, &r.key, &r.value, &r.decay, &r.rate})
    *tensor = b.swapAxes(repeatHeads(b, *tensor, heads), 1, 2);
  for (Value *gate : {&r.decay, &r.rate})
    if (shapeOf(*gate).back() == 1)
      *gate = b.reshape(*gate, shapeOf(*gate).drop_back());
  r.state = repeatHeads(b, r.state, heads);
  auto op = buildLinearAttention(b, r, scale);
  const Value grouped =
      b.reshape(op.getLastState(), {states[0], states[1], heads / states[1],
                                    states[2], states[3]});
  n.setOutput(1, b.reshape(b.slice(grouped, 2, 0, 1), states));
  return joinHeads(b, b.swapAxes(op.getOutput(), 1, 2));
}

/// For keys that are too wide for a GPU's kernel.
Value buildByPositions(const Node &n, const Recurrence &r, double scale) {
  graph::Builder &b = n.b;
  const int64_t length = shapeOf(r.query)[2];
  if (length > kMostSteps)
    fail("with keys of more than ", LinearAttentionForm::kMostKeyFeatures,
         " features, it is unrolled, so it takes at most ", kMostSteps,
         " positions, not ", length);
  const Value decay = b.exp(r.decay);
  Value state = r.state;
  SmallVector<Value> outputs;
  for (int64_t step = 0; step < length; ++step) {
    const auto row = [&](Value all) { return b.slice(all, 2, step, 1); };
    const auto column = [&](Value all) { return b.swapAxes(row(all), 2, 3); };
    const auto recall = [&](Value memory, Value probes) {
      return b.reduce(Reduction::Sum, b.mul(memory, column(probes)), 2);
    };
    state = b.mul(state, column(decay));
    Value written = row(r.value);
    if (r.isDelta) {
      written = b.sub(written, recall(state, r.key));
      written = b.mul(written, row(r.rate));
    }
    state = b.add(state, b.mul(column(r.key), written));
    outputs.push_back(
        recall(repeatHeads(b, state, shapeOf(r.query)[1]), r.query));
  }
  n.setOutput(1, state);
  return b.mul(joinHeads(b, b.concat(outputs, 2)), scale);
}

Value lowerLinearAttention(const Node &n) {
  graph::Builder &b = n.b;
  const size_t rule =
      n.choice("update_rule", {"gated_delta", "gated", "delta", "linear"});
  const int64_t keyHeads = n.integer("kv_num_heads", 0);
  Recurrence r{.query =
                   splitHeads(b, n.floatInput(0), n.integer("q_num_heads", 0)),
               .isDelta = rule % 2 == 0};
  const int64_t batch = shapeOf(r.query)[0];
  const int64_t length = shapeOf(r.query)[2];
  const int64_t depth = shapeOf(r.query)[3];
  const auto read = [&](int index, int64_t parts, int64_t features) {
    const Value split = splitHeads(b, n.floatInput(index), parts);
    return n.broadcast(split, {batch, keyHeads, length,
                               features > 0 ? features : shapeOf(split)[3]});
  };
  r.key = read(1, keyHeads, depth);
  r.value = read(2, keyHeads, 0);
  const Shape gates = {batch, keyHeads, length, 1};
  const bool decaysByFeature =
      rule < 2 && countOf(n.input(4)) > productOf(gates);
  r.decay = rule < 2 ? read(4, keyHeads, decaysByFeature ? depth : 1)
                     : b.splat(0, gates, b.getF32Type());
  r.rate = r.isDelta ? read(5, countOf(n.input(5)) / (batch * length), 1)
                     : b.splat(1, gates, b.getF32Type());
  const Shape shape = {batch, keyHeads, depth, shapeOf(r.value)[3]};
  r.state = n.hasInput(3) ? n.broadcast(n.floatInput(3), shape)
                          : b.splat(0, shape, b.getF32Type());
  const double given = n.real("scale", 0);
  const double scale = given == 0 ? 1 / std::sqrt(depth) : given;
  return depth > LinearAttentionForm::kMostKeyFeatures
             ? buildByPositions(n, r, scale)
             : buildByChunks(n, r, scale);
}

/// The heads that `repeat_interleave` made these from, or else these.
Value findDistinctHeads(graph::Builder &b, Value heads) {
  auto merged = heads.getDefiningOp<graph::ReshapeOp>();
  auto repeated =
      merged ? merged.getSource().getDefiningOp<graph::BroadcastOp>() : nullptr;
  if (!repeated || rankOf(repeated) != 5)
    return heads;
  const ArrayRef<int64_t> s = shapeOf(heads);
  const int64_t count = shapeOf(repeated)[2];
  const Value source = repeated.getSource();
  return shapeOf(source) == ArrayRef<int64_t>{s[0], s[1], count, 1, s[3]} &&
                 count * shapeOf(repeated)[3] == s[2]
             ? b.reshape(source, {s[0], s[1], count, s[3]})
             : heads;
}

/// To length 1, as a norm, which is one kernel each way.
Value normalizeHeads(graph::Builder &b, Value heads, double epsilon) {
  const auto size = static_cast<double>(shapeOf(heads).back());
  return b.layerNorm(heads, b.splat(1 / std::sqrt(size), {}, b.getF32Type()),
                     nullptr, epsilon / size, /*rms=*/true);
}

/// The op of our own domain, which docs/formats.md defines. So are the next
/// two.
Value lowerOwnLinearAttention(const Node &n) {
  Recurrence r{n.floatInput(0), n.floatInput(1), n.floatInput(2),
               n.floatInput(3), n.floatInput(4)};
  if (rankOf(r.query) != 4 || rankOf(r.key) != 4 || rankOf(r.value) != 4)
    fail("it takes tensors of [batch, position, head, feature]");
  if (const Value query = findDistinctHeads(n.b, r.query),
      key = findDistinctHeads(n.b, r.key);
      shapeOf(query) == shapeOf(key))
    std::tie(r.query, r.key) = std::pair(query, key);
  if (n.attribute("epsilon"))
    for (Value *heads : {&r.query, &r.key})
      *heads = normalizeHeads(n.b, *heads, n.real("epsilon", 0));
  const ArrayRef<int64_t> values = shapeOf(r.value);
  const Shape shape = {values[0], values[2], shapeOf(r.key)[3], values[3]};
  r.state = n.hasInput(5) ? n.broadcast(n.floatInput(5), shape)
                          : n.b.splat(0, shape, n.b.getF32Type());
  r.isDelta = n.integer("delta", 0) != 0;
  auto op = buildLinearAttention(n.b, r, n.real("scale", 1));
  n.setOutput(1, op.getLastState());
  return op.getOutput();
}

/// Positions that cut no row short.
Value buildOpenPositions(const Node &n, Value input) {
  if (rankOf(input) != 3)
    fail("it takes a tensor of [batch, position, channel]");
  return n.b.splat(INT32_MAX, shapeOf(input).take_front(2), n.b.getI32Type());
}

Value lowerSelectiveScan(const Node &n) {
  const Value input = n.floatInput(0);
  const Value positions = buildOpenPositions(n, input);
  return n.b.make<graph::SelectiveScanOp>(
      input.getType(), input, n.floatInput(1), n.floatInput(2), n.floatInput(3),
      n.floatInput(4), positions);
}

/// From [batch, position, channel] and [channel, tap]. A filter that is too
/// long for the kernel becomes a sum of shifted slices.
Value buildCausalConvolution(const Node &n, Value input, Value filter,
                             bool hasSilu) {
  graph::Builder &b = n.b;
  const Value positions = buildOpenPositions(n, input);
  const ArrayRef<int64_t> s = shapeOf(input);
  if (rankOf(filter) != 2 || shapeOf(filter)[0] != s[2] ||
      shapeOf(filter)[1] > kMostSteps)
    fail("it needs one filter of at most ", kMostSteps,
         " taps for each channel");
  const int64_t taps = shapeOf(filter)[1];
  const Value bias = n.hasInput(2) ? n.broadcast(n.floatInput(2), s[2])
                                   : b.splat(0, s[2], b.getF32Type());
  if (taps <= CausalConvolutionForm::kMostTaps && !n.rounds())
    return b.make<graph::CausalConvolutionOp>(input.getType(), input, filter,
                                              bias, positions, hasSilu);
  const Value padded = b.pad(input, 1, taps - 1, 0, 0);
  Value sums = b.splat(0, s, b.getF32Type());
  for (int64_t tap = 0; tap < taps; ++tap)
    sums = b.add(sums, b.mul(b.slice(padded, 1, tap, s[1]),
                             b.reshape(b.slice(filter, 1, tap, 1), s[2])));
  sums = b.add(sums, bias);
  return hasSilu ? n.map(Function::Silu, n.round(sums)) : sums;
}

Value lowerCausalConv(const Node &n) {
  graph::Builder &b = n.b;
  const Value input = n.floatInput(0);
  const Value weight = n.floatInput(1);
  const ArrayRef<int64_t> s = shapeOf(input);
  if (s.size() != 3 || rankOf(weight) != 3 ||
      shapeOf(weight).drop_back() != ArrayRef<int64_t>{s[1], 1})
    fail("it needs [batch, channel, position] and one filter for each channel");
  const int64_t taps = shapeOf(weight)[2];
  const int64_t past = n.hasInput(3) ? taps - 1 : 0;
  const Value joined =
      past > 0
          ? b.concat({n.broadcast(n.floatInput(3), {s[0], s[1], past}), input},
                     2)
          : input;
  n.setOutput(1, taps > 1 ? b.slice(b.pad(joined, 2, taps - 1 - past, 0, 0), 2,
                                    s[2], taps - 1)
                          : nullptr);
  const Value result = buildCausalConvolution(
      n, b.swapAxes(joined, 1, 2), b.reshape(weight, {s[1], taps}),
      n.choice("activation", {"none", "silu", "swish"}) > 0);
  return b.swapAxes(b.slice(result, 1, past, s[2]), 1, 2);
}

} // namespace

void addLinearAttentionLowerings(Lowerings &to) {
  to["CausalConvWithState"] = lowerCausalConv;
  to["LinearAttention"] = lowerLinearAttention;
  to["memopt.LinearAttention"] = lowerOwnLinearAttention;
  to["memopt.SelectiveScan"] = lowerSelectiveScan;
  to["memopt.CausalConv"] = [](const Node &n) {
    return buildCausalConvolution(n, n.floatInput(0), n.floatInput(1),
                                  n.integer("silu", 0) != 0);
  };
}

} // namespace memopt::import
