// The rules of attention and of its gradient, which share most of them.

#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {
namespace {

struct Sizes {
  template <typename Op>
  explicit Sizes(Op op)
      : batch(shapeOf(op.getQuery())[0]), queries(shapeOf(op.getQuery())[1]),
        heads(shapeOf(op.getQuery())[2]), keySize(shapeOf(op.getQuery())[3]),
        keys(shapeOf(op.getValue())[1]), keyHeads(shapeOf(op.getValue())[2]),
        valueSize(shapeOf(op.getValue())[3]) {}

  int64_t batch, queries, heads, keySize, keys, keyHeads, valueSize;
};

template <typename Op>
LogicalResult verifyAttention(Op op) {
  if (rankOf(op.getQuery()) != 4 || rankOf(op.getValue()) != 4)
    return op.emitOpError("takes tensors of [batch, position, head, feature]");
  const Sizes n(op);
  const Type element = elementOf(op.getQuery());
  const auto has = [&](Value value, ArrayRef<int64_t> shape, Type type) {
    return !value || value.getType() == RankedTensorType::get(shape, type);
  };
  mlir::Builder types(op);
  if (!isa<FloatType>(element) || n.heads % n.keyHeads != 0 ||
      !has(op.getKey(), {n.batch, n.keys, n.keyHeads, n.keySize}, element) ||
      !has(op.getValue(), {n.batch, n.keys, n.keyHeads, n.valueSize}, element))
    return op.emitOpError("needs keys and values that suit the query");
  if (!has(op.getOutput(), {n.batch, n.queries, n.heads, n.valueSize},
           element) ||
      !has(op.getLogSumExp(), {n.batch, n.heads, n.queries},
           types.getF32Type()))
    return op.emitOpError("needs an output and statistics for each query");
  if (!has(op.getBias(), {n.batch, n.heads, n.queries, n.keys}, element))
    return op.emitOpError("needs a bias of [batch, head, query, key]");
  if (!(op.getDropout() >= 0 && op.getDropout() < 1) ||
      (op.getDropout() > 0) != (op.getRandomKeys() != nullptr) ||
      !has(op.getRandomKeys(), {n.batch, n.heads}, types.getI64Type()))
    return op.emitOpError("needs a dropout in [0, 1), and with one above 0 "
                          "random keys of [batch, head]");
  return success();
}

template <typename Op>
SmallVector<LoopAxis> attentionAxes(Op op) {
  const Sizes n(op);
  const auto headAxis = [&](Value value) -> int64_t {
    return rankOf(value) == 4 ? 2 : 1;
  };
  LoopAxis heads{llvm::map_to_vector<4>(op->getOperands(), headAxis),
                 llvm::map_to_vector<4>(op->getResults(), headAxis),
                 n.keyHeads};
  if (op.getBias())
    heads.operands[op.getBiasMutable()[0].getOperandNumber()] = 1;
  auto axes = matchingAxes(op, [](int64_t axis) { return axis == 0; });
  axes.push_back(heads);
  return axes;
}

template <typename Op>
bool acceptsAttentionLayout(Op op, unsigned operand, const Layout &layout) {
  const std::optional<Shape> strides = layout.strides();
  if (!strides || strides->size() != 4)
    return strides && layout.isDense();
  if (shapeOf(op->getOperand(operand))[3] > 1 && strides->back() != 1)
    return false;
  const bool isBias =
      op.getBias() && op.getBiasMutable()[0].getOperandNumber() == operand;
  // cuDNN loads 16 bytes at a time, and repeats nothing but a bias.
  for (int64_t axis = 0; op.getCudnn() && axis < 3; ++axis)
    if ((*strides)[axis] % 8 != 0 ||
        (!isBias && !layout.axes[axis].empty() && !layout.variesAlong(axis)))
      return false;
  return !op.getCudnn() || (layout.offset % 8 == 0 && layout.step % 8 == 0);
}

/// Both ops must choose alike, since the two kernels draw different masks.
template <typename Op>
void chooseAttentionKernel(Op op, const Target &target) {
  const Sizes n(op);
  op.setCudnn(target.hasCudnnAttention && !elementOf(op.getQuery()).isF32() &&
              n.keySize == n.valueSize && n.keySize % 8 == 0 &&
              n.keySize <= 128 && n.queries > 1 && n.keys > 1 &&
              (!op.getBias() || n.keys % 8 == 0));
}

/// The work of one pass over the scores, with its two products.
template <typename Op>
double attentionFlops(Op op) {
  const Sizes n(op);
  return (op.getCausal() ? 1.0 : 2.0) *
         static_cast<double>(n.batch * n.heads * n.queries) *
         static_cast<double>(n.keys * (n.keySize + n.valueSize));
}

/// cuDNN's own bookkeeping.
constexpr int64_t kCudnnBaseBytes = int64_t{16} * 1024;

} // namespace

LogicalResult AttentionOp::verify() { return verifyAttention(*this); }

void AttentionOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  if (getBias())
    out.refuse(getBias(), "bias");
  const ValueRange tensors = getOperands().take_front(3);
  auto gradient = b.make<AttentionGradOp>(
      tensors.getTypes(), getQuery(), getKey(), getValue(), getOutput(),
      getLogSumExp(), b.cast(cotangent, elementOf(getOutput())), getBias(),
      getRandomKeys(), getScale(), getCausal(), getDropout(), getCudnn());
  for (const auto [tensor, result] : llvm::zip(tensors, gradient.getResults()))
    out.add(tensor, [&]() -> Value { return result; });
}

void AttentionOp::disableRandomness() {
  getRandomKeysMutable().clear();
  setDropout(0);
}

PrecisionRule AttentionOp::getPrecisionRule() { return PrecisionRule::Narrow; }

SmallVector<LoopAxis> AttentionOp::getLoopAxes() {
  return attentionAxes(*this);
}

bool AttentionOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return acceptsAttentionLayout(*this, operand, layout);
}

void AttentionOp::specialize(const Target &target) {
  chooseAttentionKernel(*this, target);
}

int64_t AttentionOp::getWorkspaceBytes() {
  return getCudnn() ? kCudnnBaseBytes : 0;
}

double AttentionOp::getFlops() { return attentionFlops(*this); }

LogicalResult AttentionGradOp::verify() {
  if (!llvm::equal(getOperands().take_front(3).getTypes(), getResultTypes()) ||
      getOutput().getType() != getOutputGrad().getType())
    return emitOpError("needs each gradient to have its tensor's type");
  return verifyAttention(*this);
}

SmallVector<LoopAxis> AttentionGradOp::getLoopAxes() {
  return attentionAxes(*this);
}

bool AttentionGradOp::acceptsLayout(unsigned operand, const Layout &layout) {
  return acceptsAttentionLayout(*this, operand, layout);
}

void AttentionGradOp::specialize(const Target &target) {
  chooseAttentionKernel(*this, target);
}

/// Both kernels keep one f32 per query. cuDNN also sums the query's gradient in
/// f32, and with grouped heads holds those of keys and values for every head.
/// Two lengths per batch row may be passed to it.
int64_t AttentionGradOp::getWorkspaceBytes() {
  const Sizes n(*this);
  if (!getCudnn())
    return 4 * n.batch * n.heads * n.queries;
  const auto padded = [](int64_t size, int64_t tile) {
    return static_cast<int64_t>(llvm::alignTo(size, tile));
  };
  const int64_t features = padded(n.keySize, 64);
  int64_t perHead = 4 * padded(n.queries, 128) * (features + 2);
  if (n.heads != n.keyHeads)
    perHead += 4 * padded(n.keys, 128) * features;
  return kCudnnBaseBytes + n.batch * (8 + n.heads * perHead);
}

double AttentionGradOp::getFlops() { return 2.5 * attentionFlops(*this); }

} // namespace memopt::graph
