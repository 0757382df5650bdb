// The rules of linear attention, its causal convolution and the selective scan.

#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {
namespace {

constexpr int64_t kNone = LoopAxis::kNone;

bool hasStrides(const Layout &layout) { return layout.strides().has_value(); }

bool hasDenseRows(const Layout &layout) {
  const std::optional<Shape> strides = layout.strides();
  return strides && (layout.axes.back().empty() || strides->back() == 1);
}

RankedTensorType widen(Builder &b, Value like) {
  return Builder::tensor(shapeOf(like), b.getF32Type());
}

/// Adds up runs of consecutive heads, a few terms at a time: only such a sum
/// over an inner axis reads memory in order, and fuses with its reader.
Value sumGroups(Builder &b, Value heads, int64_t groups) {
  constexpr int64_t kMostTerms = 16;
  const ArrayRef<int64_t> s = shapeOf(heads);
  const int64_t size = s[2] / groups;
  if (size == 1)
    return heads;
  int64_t terms = kMostTerms;
  while (size % terms != 0)
    --terms;
  terms = terms > 1 ? terms : size;
  const Value sums =
      b.reduce(Reduction::Sum,
               b.reshape(heads, {s[0], s[1], s[2] / terms, terms, s[3]}), 3);
  return sumGroups(b, b.reshape(sums, {s[0], s[1], s[2] / terms, s[3]}),
                   groups);
}

/// The axis that the lists name, as far as the op has operands.
LoopAxis cutAlong(Operation *op, ArrayRef<int64_t> operands,
                  ArrayRef<int64_t> results, int64_t extent) {
  return {Shape(operands.take_front(op->getNumOperands())), Shape(results),
          extent};
}

template <typename Op>
SmallVector<LoopAxis> linearAxes(Op op, ArrayRef<int64_t> headsOfResults) {
  // One head of queries and keys serves every part.
  const int64_t keyHeads = shapeOf(op.getKey())[2];
  const int64_t ofKeys = keyHeads > 1 ? 2 : kNone;
  return {matchingAxes(op, [](int64_t axis) { return axis == 0; })[0],
          cutAlong(op, {ofKeys, ofKeys, 2, 2, 2, 1, 2, 1}, headsOfResults,
                   keyHeads > 1 ? keyHeads : shapeOf(op.getValue())[2])};
}

bool acceptsLinearLayout(unsigned operand, const Layout &layout) {
  constexpr unsigned kState = 5;
  constexpr unsigned kLastStateGradient = 7;
  return layout.axes.size() < 4 || operand == kState ||
                 operand == kLastStateGradient
             ? hasStrides(layout)
             : hasDenseRows(layout);
}

SmallVector<LoopAxis> causalAxes(Operation *op, ArrayRef<int64_t> rows,
                                 ArrayRef<int64_t> channels) {
  const ArrayRef<int64_t> shape = shapeOf(op->getOperand(0));
  return {cutAlong(op, {0, kNone, kNone, 0, 0}, rows, shape[0]),
          cutAlong(op, {2, 0, 0, kNone, 2}, channels, shape[2])};
}

bool acceptsCausalLayout(unsigned /*operand*/, const Layout &layout) {
  return layout.axes.size() == 3 ? hasDenseRows(layout) : hasStrides(layout);
}

SmallVector<LoopAxis> selectiveAxes(Operation *op, ArrayRef<int64_t> channels) {
  const ArrayRef<int64_t> shape = shapeOf(op->getOperand(0));
  return {cutAlong(op, {0, 0, 0, 0, kNone, 0, 0}, Shape(channels.size(), 0),
                   shape[0]),
          cutAlong(op, {2, 2, kNone, kNone, 0, kNone, 2}, channels, shape[2])};
}

} // namespace

void LinearAttentionOp::differentiate(Builder &b, Value cotangent,
                                      Cotangents &out) {
  const ArrayRef<int64_t> keys = shapeOf(getKey());
  const int64_t heads = shapeOf(getValue())[2];
  const Type perHead =
      getKey().getType().clone({keys[0], keys[1], heads, keys[3]});
  auto gradient = b.make<LinearAttentionGradOp>(
      perHead, perHead, getValue().getType(), widen(b, getDecay()),
      widen(b, getRate()), getLastState().getType(), getQuery(), getKey(),
      getValue(), getDecay(), getRate(), getState(),
      b.cast(cotangent, elementOf(getOutput())), out.take(getLastState()),
      getScale(), getDelta());
  for (const auto [operand, result] :
       llvm::zip(getOperands(), gradient.getResults()))
    out.add(operand, [&]() -> Value {
      if (shapeOf(result) == shapeOf(operand))
        return result;
      return sumGroups(b, result, keys[2]);
    });
}

PrecisionRule LinearAttentionOp::getPrecisionRule() {
  return PrecisionRule::NarrowThree;
}

SmallVector<LoopAxis> LinearAttentionOp::getLoopAxes() {
  return linearAxes(*this, {2, 1});
}

SmallVector<LoopAxis> LinearAttentionGradOp::getLoopAxes() {
  return linearAxes(*this, {2, 2, 2, 2, 2, 1});
}

void CausalConvolutionOp::differentiate(Builder &b, Value cotangent,
                                        Cotangents &out) {
  const Value slope = b.cast(cotangent, elementOf(getInput()));
  // The filter's gradient comes first, so the slope's last reader is the other.
  CausalFilterGradOp ofWeights;
  for (const unsigned index : {0, 1})
    out.add(index == 0 ? getFilter() : getBias(), [&]() -> Value {
      if (!ofWeights)
        ofWeights = b.make<CausalFilterGradOp>(
            widen(b, getFilter()), widen(b, getBias()), getInput(), getFilter(),
            getBias(), getPositions(), slope, getSilu());
      return ofWeights.getResult(index);
    });
  out.add(getInput(), [&]() -> Value {
    return b.make<CausalConvolutionGradOp>(getType(), getInput(), getFilter(),
                                           getBias(), getPositions(), slope,
                                           getSilu());
  });
}

PrecisionRule CausalConvolutionOp::getPrecisionRule() {
  return PrecisionRule::First;
}

SmallVector<LoopAxis> CausalConvolutionOp::getLoopAxes() {
  return causalAxes(*this, 0, 2);
}

SmallVector<LoopAxis> CausalConvolutionGradOp::getLoopAxes() {
  return causalAxes(*this, 0, 2);
}

SmallVector<LoopAxis> CausalFilterGradOp::getLoopAxes() {
  return causalAxes(*this, {kNone, kNone}, {0, 0});
}

void SelectiveScanOp::differentiate(Builder &b, Value cotangent,
                                    Cotangents &out) {
  const ArrayRef<int64_t> decays = shapeOf(getDecay());
  auto gradient = b.make<SelectiveScanGradOp>(
      getType(), getStep().getType(), widen(b, getKey()), widen(b, getQuery()),
      Builder::tensor({shapeOf(getInput())[0], decays[0], decays[1]},
                      b.getF32Type()),
      getInput(), getStep(), getKey(), getQuery(), getDecay(), getPositions(),
      b.cast(cotangent, elementOf(getInput())));
  for (const auto [operand, result] :
       llvm::zip(getOperands(), gradient.getResults()))
    out.add(operand, [&]() -> Value {
      if (result != gradient.getDecayGrad())
        return result;
      return b.reshape(b.reduce(Reduction::Sum, result, 0), decays);
    });
}

PrecisionRule SelectiveScanOp::getPrecisionRule() {
  return PrecisionRule::First;
}

SmallVector<LoopAxis> SelectiveScanOp::getLoopAxes() {
  return selectiveAxes(*this, 2);
}

SmallVector<LoopAxis> SelectiveScanGradOp::getLoopAxes() {
  return selectiveAxes(*this, {2, 2, kNone, kNone, 1});
}

static bool acceptsStrides(unsigned /*operand*/, const Layout &layout) {
  return hasStrides(layout);
}

#define KERNEL_RULES(Op, accepts, launches)                                    \
  bool Op::acceptsLayout(unsigned operand, const Layout &layout) {             \
    return accepts(operand, layout);                                           \
  }                                                                            \
  int64_t Op::getLaunches() { return launches; }

KERNEL_RULES(LinearAttentionOp, acceptsLinearLayout, 2)
KERNEL_RULES(LinearAttentionGradOp, acceptsLinearLayout, 3)
KERNEL_RULES(CausalConvolutionOp, acceptsCausalLayout, 1)
KERNEL_RULES(CausalConvolutionGradOp, acceptsCausalLayout, 1)
KERNEL_RULES(CausalFilterGradOp, acceptsCausalLayout, 2)
KERNEL_RULES(SelectiveScanOp, acceptsStrides, 1)
KERNEL_RULES(SelectiveScanGradOp, acceptsStrides, 2)

} // namespace memopt::graph
