// The layers of linear attention, which carry a state along the sequence.

#include "Decompositions.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// Each position, or tap, becomes ops of its own.
constexpr int64_t kMostSteps = 512;

Value lowerLinearAttention(const Node &n) {
  graph::Builder &b = n.b;
  const size_t rule =
      n.choice("update_rule", {"gated_delta", "gated", "delta", "linear"});
  const int64_t heads = n.integer("q_num_heads", 0);
  const int64_t keyHeads = n.integer("kv_num_heads", 0);
  const Value query = splitHeads(b, n.floatInput(0), heads);
  const int64_t batch = shapeOf(query)[0];
  const int64_t length = shapeOf(query)[2];
  const int64_t depth = shapeOf(query)[3];
  if (length > kMostSteps)
    fail("it is unrolled, so it takes at most ", kMostSteps, " positions, not ",
         length);
  const auto read = [&](int index, int64_t parts, int64_t features) {
    const Value split = splitHeads(b, n.floatInput(index), parts);
    return n.broadcast(split, {batch, keyHeads, length,
                               features > 0 ? features : shapeOf(split)[3]});
  };
  const Value key = read(1, keyHeads, depth);
  const Value value = read(2, keyHeads, 0);
  const Value decay = rule < 2 ? b.exp(read(4, keyHeads, depth)) : nullptr;
  const Value rate = rule % 2 == 0
                         ? read(5, countOf(n.input(5)) / (batch * length), 1)
                         : nullptr;

  const Shape shape = {batch, keyHeads, depth, shapeOf(value)[3]};
  Value state = n.hasInput(3) ? n.broadcast(n.floatInput(3), shape)
                              : b.splat(0, shape, b.getF32Type());
  SmallVector<Value> outputs;
  for (int64_t step = 0; step < length; ++step) {
    const auto row = [&](Value all) { return b.slice(all, 2, step, 1); };
    const auto column = [&](Value all) { return b.swapAxes(row(all), 2, 3); };
    const auto recall = [&](Value memory, Value probes) {
      return b.reduce(Reduction::Sum, b.mul(memory, column(probes)), 2);
    };
    if (decay)
      state = b.mul(state, column(decay));
    Value written = row(value);
    if (rate) {
      written = b.sub(written, recall(state, key));
      written = b.mul(written, row(rate));
    }
    state = b.add(state, b.mul(column(key), written));
    outputs.push_back(recall(repeatHeads(b, state, heads), query));
  }
  n.setOutput(1, state);
  const double scale = n.real("scale", 0);
  return b.mul(joinHeads(b, b.concat(outputs, 2)),
               scale == 0 ? 1 / std::sqrt(depth) : scale);
}

/// A short filter for each channel, as a sum of shifted slices.
Value lowerCausalConv(const Node &n) {
  graph::Builder &b = n.b;
  const Value input = n.floatInput(0);
  const Value weight = n.floatInput(1);
  const ArrayRef<int64_t> s = shapeOf(input);
  if (s.size() != 3 || rankOf(weight) != 3 ||
      shapeOf(weight).drop_back() != ArrayRef<int64_t>{s[1], 1} ||
      shapeOf(weight)[2] > kMostSteps)
    fail("it needs [batch, channel, position] and one filter of at most ",
         kMostSteps, " taps for each channel");
  const int64_t taps = shapeOf(weight)[2];
  const Value padded =
      n.hasInput(3) && taps > 1
          ? b.concat(
                {n.broadcast(n.floatInput(3), {s[0], s[1], taps - 1}), input},
                2)
          : b.pad(input, 2, taps - 1, 0, 0);
  n.setOutput(1, taps > 1 ? b.slice(padded, 2, s[2], taps - 1) : nullptr);

  const Value filters = b.reshape(weight, {s[1], taps});
  Value sums = b.splat(0, s, b.getF32Type());
  for (int64_t tap = 0; tap < taps; ++tap)
    sums = b.add(sums, n.map(Function::Mul, {b.slice(padded, 2, tap, s[2]),
                                             b.slice(filters, 1, tap, 1)}));
  if (n.hasInput(2))
    sums = b.add(sums, insertAxis(b, n.broadcast(n.floatInput(2), s[1]), 1));
  const bool gates = n.choice("activation", {"none", "silu", "swish"}) > 0;
  return gates ? n.map(Function::Silu, n.round(sums)) : sums;
}

} // namespace

void addLinearAttentionLowerings(Lowerings &to) {
  to["CausalConvWithState"] = lowerCausalConv;
  to["LinearAttention"] = lowerLinearAttention;
}

} // namespace memopt::import
