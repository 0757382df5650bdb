#include "memopt/Dialect/Graph/Constants.h"

#include "memopt/Dialect/Graph/Ops.h"
#include "memopt/Support/Limits.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace mlir;

namespace memopt::graph {

static APFloat toFloat(Number value, FloatType type) {
  APFloat result(static_cast<double>(value));
  bool inexact = false;
  result.convert(type.getFloatSemantics(), APFloat::rmNearestTiesToEven,
                 &inexact);
  return result;
}

int64_t saturate(Number number) {
  return std::isnan(number) ? 0
                            : static_cast<int64_t>(std::clamp<Number>(
                                  number, INT64_MIN, INT64_MAX));
}

int64_t bitsOf(Number integer) {
  return integer > INT64_MAX && integer <= UINT64_MAX
             ? static_cast<int64_t>(static_cast<uint64_t>(integer))
             : saturate(integer);
}

static APInt toInteger(Number value, Type type) {
  if (type.isInteger(1))
    return {1, value != 0};
  const Number most = type.isUnsignedInteger(64) ? UINT64_MAX : INT64_MAX;
  const Number finite =
      std::isnan(value) ? 0 : std::clamp<Number>(value, INT64_MIN, most);
  return APInt(64, bitsOf(finite), /*isSigned=*/true)
      .trunc(type.getIntOrFloatBitWidth());
}

static Number fromInteger(const APInt &value, Type type) {
  if (type.isInteger(1) || type.isUnsignedInteger())
    return value.getZExtValue();
  return value.getSExtValue();
}

Number roundTo(Number value, Type element) {
  if (element.isF32())
    return static_cast<float>(value);
  if (const auto type = dyn_cast<FloatType>(element))
    return toFloat(value, type).convertToDouble();
  return fromInteger(toInteger(value, element), element);
}

DenseElementsAttr makeElements(ShapedType type, ArrayRef<Number> numbers) {
  if (const auto element = dyn_cast<FloatType>(type.getElementType()))
    return DenseElementsAttr::get(type,
                                  llvm::map_to_vector(numbers, [&](Number x) {
                                    return toFloat(x, element);
                                  }));
  return DenseElementsAttr::get(type,
                                llvm::map_to_vector(numbers, [&](Number x) {
                                  return toInteger(x, type.getElementType());
                                }));
}

Numbers readElements(DenseElementsAttr elements) {
  Numbers numbers;
  numbers.reserve(elements.size());
  if (isa<FloatType>(elements.getElementType()))
    for (const APFloat &value : elements.getValues<APFloat>())
      numbers.push_back(value.convertToDouble());
  else
    for (const APInt &value : elements.getValues<APInt>())
      numbers.push_back(fromInteger(value, elements.getElementType()));
  return numbers;
}

std::optional<Number> splatOf(Value value) {
  auto constant = sourceOf(value).getDefiningOp<ConstantOp>();
  auto elements =
      constant ? dyn_cast<SplatElementsAttr>(constant.getValue()) : nullptr;
  if (!elements)
    return std::nullopt;
  return readElements(
      elements.resizeSplat(elements.getType().clone(ArrayRef<int64_t>())))[0];
}

Numbers readThrough(const Layout &layout, const Numbers &storage) {
  std::vector<int64_t> offsets = {layout.offset};
  for (const Factor &factor : layout.flatten()) {
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets)
      for (int64_t step = 0; step < factor.size; ++step)
        finer.push_back(offset + step * factor.stride);
    offsets = std::move(finer);
  }
  Numbers numbers;
  numbers.reserve(offsets.size());
  for (const int64_t offset : offsets)
    numbers.push_back(storage[offset]);
  return numbers;
}

std::optional<Numbers> Evaluator::compute(Operation *op) const {
  SmallVector<const Numbers *> operands;
  for (const Value operand : op->getOperands())
    operands.push_back(known.find(operand)->second.get());
  if (llvm::is_contained(operands, nullptr))
    return std::nullopt;
  if (auto view = dyn_cast<ViewLike>(op)) {
    const auto layout = view.applyTo(Layout::dense(op->getOperand(0)));
    return layout ? std::optional(readThrough(*layout, *operands[0]))
                  : std::nullopt;
  }
  std::optional<Numbers> numbers = cast<Evaluable>(op).evaluate(operands);
  const Type element = elementOf(op->getResult(0));
  if (numbers)
    for (Number &number : *numbers)
      number = roundTo(number, element);
  return numbers;
}

const Numbers *Evaluator::evaluate(Value value) {
  // Nothing is computed before all that the value needs is found constant.
  llvm::SetVector<Value> needed;
  const auto isSeen = [&](Value each) {
    return known.contains(each) || needed.contains(each);
  };
  const auto isUnknown = [&](Value each) {
    const auto found = known.find(each);
    return found != known.end() && !found->second;
  };
  // A loop, since a graph may be deeper than the stack.
  SmallVector<Value> pending = {value};
  while (!pending.empty()) {
    const Value next = pending.back();
    Operation *op = next.getDefiningOp();
    if (isSeen(next)) {
      pending.pop_back();
    } else if (countOf(next) > maxElements ||
               !isa_and_nonnull<ViewLike, Evaluable>(op) ||
               llvm::any_of(op->getOperands(), isUnknown)) {
      known.try_emplace(next);
    } else if (llvm::all_of(op->getOperands(), isSeen)) {
      needed.insert(next);
    } else {
      llvm::append_range(pending, op->getOperands());
    }
  }
  if (known.contains(value))
    return known[value].get();
  for (const Value next : needed) {
    std::optional<Numbers> numbers =
        countOf(next) <= 2 * limits::kRank ||
                keptElements < limits::kAllFoldedElements
            ? compute(next.getDefiningOp())
            : std::nullopt;
    keptElements += numbers ? countOf(next) : 0;
    known[next] =
        numbers ? std::make_unique<Numbers>(std::move(*numbers)) : nullptr;
  }
  return known[value].get();
}

} // namespace memopt::graph
