// The op of our own domain, which memopt.export writes. docs/formats.md has its
// definition.

#include "Node.h"

#include "kernels/attention/Contract.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

Value readBlockLists(const Node &n, ArrayRef<int64_t> query, int64_t keys) {
  const int64_t size = n.integer("block_size", 0);
  const Shape entries = n.integers("blocks");
  const int64_t lists =
      size > 0 && size <= INT32_MAX ? query[2] * ceilDiv(query[1], size) : 0;
  if (lists == 0 || entries.empty() || std::ssize(entries) % lists != 0)
    fail("it needs a block_size, and in `blocks` a list of one length for each "
         "head and block of queries");
  for (const int64_t entry : entries)
    if (entry < AttentionForm::kEveryBlock || entry >= ceilDiv(keys, size))
      fail("it lists block ", entry, " of ", ceilDiv(keys, size));
  Shape shape = {1, query[2], lists / query[2], std::ssize(entries) / lists};
  const Value table =
      n.constant({entries.begin(), entries.end()}, shape, n.b.getI32Type());
  shape[0] = query[0];
  return n.b.broadcast(table, shape);
}

/// Lets the runtime refuse a row that has more global tokens than slots.
void boundGlobalTokens(const Node &n, int64_t slots) {
  const Value marks = n.scope.values.lookup(n.text("global_input", ""));
  if (auto input = marks ? marks.getDefiningOp<graph::InputOp>() : nullptr)
    input.setMostNonzero(slots);
}

Value lowerSparseAttention(const Node &n) {
  graph::Builder &b = n.b;
  const Value query = n.floatInput(0);
  const Value value = n.floatInput(2);
  if (rankOf(query) != 4 || rankOf(value) != 4)
    fail("it takes tensors of [batch, position, head, feature]");
  const ArrayRef<int64_t> shape = shapeOf(query);
  const int64_t keys = shapeOf(value)[1];
  Value bias;
  if (n.hasInput(3)) {
    bias = n.broadcast(n.floatInput(3), {shape[0], keys});
    bias = b.broadcast(b.reshape(bias, {shape[0], 1, 1, keys}),
                       {shape[0], shape[2], shape[1], keys});
  }
  const double dropout = n.real("dropout", 0);
  Value randomKeys;
  if (dropout > 0) {
    const Shape perHead = {shape[0], shape[2]};
    randomKeys = b.randomKey(n.scope.randomStreams++, perHead);
    randomKeys = b.add(randomKeys, b.iota(perHead));
  }
  const Value key = n.floatInput(1);
  const Value blocks =
      n.attribute("blocks") ? readBlockLists(n, shape, keys) : nullptr;
  auto attention = b.make<graph::AttentionOp>(
      typeOf(query).clone({shape[0], shape[1], shape[2], shapeOf(value)[3]}),
      typeOf(query).clone({shape[0], shape[2], shape[1]}), query, key, value,
      bias, randomKeys, blocks, /*sinks=*/nullptr, /*spans=*/nullptr,
      n.real("scale", 1 / std::sqrt(shape[3])),
      /*causal=*/false, dropout);
  if (n.attribute("window")) {
    attention.setWindow(n.integer("window", 0));
    boundGlobalTokens(n, std::max<int64_t>(keys - shape[1], 0));
  }
  if (blocks) {
    attention.setBlockSize(n.integer("block_size", 0));
    attention.setRandomBlocks(n.integer("random_blocks", 0));
  }
  return attention.getOutput();
}

} // namespace

void addSparseLowerings(Lowerings &to) {
  to["memopt.SparseAttention"] = lowerSparseAttention;
}

} // namespace memopt::import
