#include "memopt/Dialect/Graph/Functions.h"

#include <numeric>

using namespace mlir;

namespace memopt::graph {

LogicalResult ReduceOp::verify() {
  const ArrayRef<int64_t> shape = shapeOf(getInput());
  if (rankOf(getResult()) != std::ssize(shape) ||
      broadcastShapes(getType().getShape(), shape) != Shape(shape))
    return emitOpError("must keep each axis or reduce it to size 1");
  return success();
}

void ReduceOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getInput(), [&] {
    if (getKind() == Reduction::Sum)
      return b.broadcast(cotangent, shapeOf(getInput()));
    // Ties share the gradient, as in PyTorch's amax.
    const Value wins = b.eq(getInput(), getResult());
    const Value winners =
        b.make<ReduceOp>(getType().clone(b.getF32Type()), Reduction::Sum,
                         b.cast(wins, b.getF32Type()));
    return b.select(wins, b.div(cotangent, winners), 0);
  });
}

SmallVector<LoopAxis> ReduceOp::getLoopAxes() {
  auto axes = matchingAxes(*this, [&](int64_t axis) {
    return !reduces(axis) || getKind() == Reduction::Sum;
  });
  for (LoopAxis &axis : axes)
    if (const int64_t cut = axis.operands[0]; reduces(cut))
      axis = {{cut}, {LoopAxis::kNone}, shapeOf(getInput())[cut]};
  return axes;
}

/// A GPU gives a row to one block of threads, so a few very long rows are first
/// cut into runs. Returns their length, or 1.
static int64_t chooseRunLength(int64_t rows, int64_t columns) {
  if (rows >= 128 || columns <= int64_t{1} << 18)
    return 1;
  int64_t run = 4096;
  while (columns % run != 0)
    --run;
  return run;
}

Value ReduceOp::decompose(Builder &b) {
  Shape kept;
  Shape reduced;
  for (int64_t axis = 0; axis < rankOf(getInput()); ++axis)
    if (shapeOf(getInput())[axis] > 1)
      (reduces(axis) ? reduced : kept).push_back(axis);
  if (reduced.empty())
    return getInput();
  const int64_t results = countOf(getResult());
  const int64_t terms = countOf(getInput()) / results;
  const bool isMatrix = rankOf(getInput()) == 2;

  // A sum over a token's few experts then fuses with its readers, and reads
  // memory in order.
  constexpr int64_t kMostUnrolled = 16;
  if (const int64_t axis = reduced[0];
      reduced.size() == 1 && terms <= kMostUnrolled && !kept.empty() &&
      kept.front() < axis && axis < kept.back() &&
      getKind() == Reduction::Sum && isFloat(getInput())) {
    Value sum = b.slice(getInput(), axis, 0, 1);
    for (int64_t term = 1; term < terms; ++term)
      sum = b.add(sum, b.slice(getInput(), axis, term, 1));
    return sum;
  }

  // The gradient of a number for each head sums features, and then tokens. One
  // sum over both could not leave out the unused slots of packed rows.
  if (!kept.empty() && reduced.front() < kept.front() &&
      reduced.back() > kept.back() &&
      reduced[reduced.size() - 2] < kept.front() &&
      getKind() == Reduction::Sum && isFloat(getInput()))
    return b.reduce(getKind(), b.reduce(getKind(), getInput(), reduced.back()),
                    ArrayRef(reduced).drop_back());

  Value result;
  if (!kept.empty() && reduced.back() < kept.front() &&
      getKind() == Reduction::Sum && isFloat(getInput())) {
    if (isMatrix)
      return nullptr;
    result = b.reduce(getKind(), b.reshape(getInput(), {terms, results}), 0);
  } else {
    const int64_t run = chooseRunLength(results, terms);
    if (isMatrix && !reduces(0) && run == 1)
      return nullptr;
    Shape order = llvm::to_vector<4>(llvm::seq<int64_t>(rankOf(getInput())));
    llvm::stable_sort(order, [&](int64_t lhs, int64_t rhs) {
      return !reduces(lhs) && reduces(rhs);
    });
    const Value runs =
        b.reshape(b.transpose(getInput(), order), {results * terms / run, run});
    result = b.reduceRows(getKind(), b.reshape(b.reduceRows(getKind(), runs),
                                               {results, terms / run}));
  }
  return b.reshape(result, getType().getShape());
}

std::optional<Numbers> ReduceOp::evaluate(ArrayRef<const Numbers *> operands) {
  const Function function = getKind() == Reduction::Sum   ? Function::Add
                            : getKind() == Reduction::Max ? Function::Max
                                                          : Function::Min;
  const auto combine = ruleOf(function).evaluate;
  const ArrayRef<int64_t> shape = shapeOf(getInput());
  Numbers numbers(countOf(getResult()));
  std::vector<bool> started(numbers.size());
  for (int64_t position = 0; position < countOf(getInput()); ++position) {
    int64_t target = 0;
    int64_t inner = countOf(getInput());
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      inner /= shape[axis];
      if (!reduces(axis))
        target = target * shape[axis] + position / inner % shape[axis];
    }
    const Number term = (*operands[0])[position];
    numbers[target] =
        started[target] ? combine(numbers[target], term, 0) : term;
    started[target] = true;
  }
  return numbers;
}

PrecisionRule ReduceOp::getPrecisionRule() { return PrecisionRule::Wide; }

void CumSumOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getInput(), [&]() -> Value {
    return b.make<CumSumOp>(getType().clone(b.getF32Type()), cotangent,
                            !getReverse());
  });
}

SmallVector<LoopAxis> CumSumOp::getLoopAxes() {
  return matchingAxes(
      *this, [&](int64_t axis) { return axis + 1 < rankOf(getInput()); });
}

std::optional<Numbers> CumSumOp::evaluate(ArrayRef<const Numbers *> operands) {
  Numbers numbers = *operands[0];
  const int64_t width = getType().getShape().back();
  for (size_t first = 0; first < numbers.size(); first += width) {
    const MutableArrayRef<Number> row(&numbers[first], width);
    if (getReverse())
      std::partial_sum(row.rbegin(), row.rend(), row.rbegin());
    else
      std::partial_sum(row.begin(), row.end(), row.begin());
  }
  return numbers;
}

PrecisionRule CumSumOp::getPrecisionRule() { return PrecisionRule::Wide; }

} // namespace memopt::graph
