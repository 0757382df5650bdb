#include "Moment.h"

#include "Shares.h"
#include "base/Random.h"

using namespace mlir;

namespace memopt {

using namespace graph;

int64_t Moment::chooseBlock(int64_t count) {
  for (int64_t block = 256; count >= 4096 && block >= 16; --block)
    if (count % block == 0)
      return block;
  return 0;
}

Moment::Moment(graph::Builder &b, VariableOp parameter, Order order,
               bool inEightBits, int64_t share)
    : b(b), order(order) {
  const std::string name = (order == Order::Mean ? "exp_avg" : "exp_avg_sq");
  const auto declare = [&](StringRef suffix, RankedTensorType type,
                           int64_t length) {
    VariableOp variable = b.addVariable("optimizer/" + name + suffix + "/" +
                                            parameter.getSymName(),
                                        VariableRole::Optimizer, type);
    if (length > 0)
      shard(variable, length);
    return variable;
  };
  const int64_t block = inEightBits ? chooseBlock(parameter.countValues()) : 0;
  if (block == 0) {
    values = declare("", parameter.getWholeType(), share);
    before = oldValues = b.read(values);
    return;
  }
  const int64_t blocks = parameter.countValues() / block;
  const Type byte = toElementType(order == Order::Mean ? DType::I8 : DType::U8,
                                  b.getContext());
  values =
      declare("_codes", graph::Builder::tensor({blocks, block}, byte), share);
  scales =
      declare("_scales", graph::Builder::tensor({blocks, 1}, b.getF32Type()),
              share / block);
  const int64_t held = scales.getType().getNumElements();
  oldValues = b.reshape(b.read(values), {held, block});
  oldScales = b.reshape(b.read(scales), {held, 1});
  before = b.reshape(b.mul(decode(oldValues), oldScales),
                     share > 0 ? Shape{share}
                               : Shape(parameter.getType().getShape()));
}

Value Moment::decode(Value code) {
  const Value root = b.mul(code, 1 / highestCode());
  const Value square = b.mul(root, b.map(Function::Abs, {root}));
  return order == Order::Mean ? square : b.mul(square, square);
}

Value Moment::encode(Value share) {
  constexpr int64_t kFirstStream = int64_t{1} << 33;
  const Value size = b.map(Function::Abs, {share});
  Value root = b.map(Function::Sqrt, {size});
  if (order == Order::Square)
    root = b.map(Function::Sqrt, {root});
  const Value lower = b.map(
      Function::Min, {b.map(Function::Floor, {b.mul(root, highestCode())}),
                      highestCode() - 1});
  const Value upper = b.add(lower, 1);
  const Value low = decode(lower);
  const Value gap = b.sub(decode(upper), low);
  const Value key =
      b.randomKey(kFirstStream + static_cast<int64_t>(order), shapeOf(share));
  // A value draws the same number however its parameter is sharded.
  Shape all(shapeOf(share));
  all[0] *= values.getWhole() ? b.countRanks() : 1;
  const Value index = values.getWhole() ? b.share(b.iota(all), 0) : b.iota(all);
  const Value draw = b.map(Function::Random, {key, index});
  const Value threshold =
      b.add(low, b.mul(gap, b.mul(draw, 1.0 / kRandomRange)));
  const Value code = b.select(b.lt(threshold, size), upper, lower);
  if (order == Order::Mean) {
    const Value negative = b.map(Function::Neg, {code});
    return b.select(b.lt(share, 0), negative, code);
  }
  // A square rounded to zero beside a mean that is not would make a huge step.
  return b.map(Function::Max, {code, b.cast(b.lt(0, share), b.getF32Type())});
}

void Moment::assignIf(Value applies, Value after) {
  const auto assign = [&](VariableOp variable, Value next, Value old) {
    b.assign(variable, b.reshape(b.select(applies, next, old),
                                 variable.getType().getShape()));
  };
  if (scales) {
    const Value blocks = b.reshape(after, shapeOf(oldValues));
    const Value largest =
        b.reduceRows(Reduction::Max, b.map(Function::Abs, {blocks}));
    const Value divisor = b.select(b.eq(largest, 0), 1, largest);
    after = b.cast(encode(b.div(blocks, divisor)), elementOf(oldValues));
    assign(scales, largest, oldScales);
  }
  assign(values, after, oldValues);
}

} // namespace memopt
