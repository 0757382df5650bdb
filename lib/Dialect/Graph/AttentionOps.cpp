// The rules of attention and of its gradient, which share most of them.

#include "memopt/Dialect/Graph/Builder.h"

#include "base/Error.h"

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
  const auto isLength = [](int64_t x) { return x >= 0 && x <= INT32_MAX; };
  if (!isLength(op.getWindow()) || !isLength(op.getBlockSize()))
    return op.emitOpError("needs a window and a block size in [0, 2^31)");
  const Value blocks = op.getBlocks();
  if ((op.getBlockSize() > 0) != (blocks != nullptr) ||
      (blocks && (rankOf(blocks) != 4 ||
                  !has(blocks,
                       {n.batch, n.heads, ceilDiv(n.queries, op.getBlockSize()),
                        shapeOf(blocks)[3]},
                       types.getI32Type()))))
    return op.emitOpError("needs, with a block size, i32 lists of [batch, "
                          "head, block of queries, entry]");
  return success();
}

/// The bias and the lists, which have their heads before their positions.
template <typename Op>
bool isPattern(Op op, unsigned operand) {
  const Value value = op->getOperand(operand);
  return value == op.getBlocks() ||
         (op.getBias() && op.getBiasMutable()[0].getOperandNumber() == operand);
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
  for (const unsigned operand : llvm::seq(op->getNumOperands()))
    if (isPattern(op, operand))
      heads.operands[operand] = 1;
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
  const bool isBias = isPattern(op, operand);
  if (!op.getCudnn() && (!op.getTiled() || isBias))
    return true;
  // Both load 16 bytes at a time, and cuDNN repeats nothing but a bias.
  for (int64_t axis = 0; axis < 3; ++axis)
    if ((*strides)[axis] % 8 != 0 ||
        (!isBias && !layout.axes[axis].empty() && !layout.variesAlong(axis)))
      return false;
  return layout.offsetDivisor() % 8 == 0;
}

/// Both ops must choose alike, since cuDNN draws other masks than we do.
template <typename Op>
void chooseAttentionKernel(Op op, const Target &target) {
  const Sizes n(op);
  const bool suitsTiles = target.isGpu() && !elementOf(op.getQuery()).isF32() &&
                          n.keySize == n.valueSize && n.keySize % 8 == 0 &&
                          n.keySize <= 128;
  // Dropout slows cuDNN more than it slows our products by warp groups.
  const bool tilesAreFaster =
      target.architecture == 90 && n.keySize == 64 && op.getDropout() > 0;
  op.setCudnn(suitsTiles && target.hasCudnnAttention && !tilesAreFaster &&
              op.getWindow() == 0 && !op.getBlocks() && n.queries > 1 &&
              n.keys > 1 && (!op.getBias() || n.keys % 8 == 0));
  op.setTiled(suitsTiles && !op.getCudnn());
  if (op.getTiled() && target.architecture >= 75)
    op.setMmaDepth(target.architecture >= 80 ? 16 : 8);
}

/// About how many keys a query's tiles hold.
template <typename Op>
double countKeysVisited(Op op) {
  constexpr int64_t kTile = 64;
  const Sizes n(op);
  int64_t keys = n.keys;
  if (op.getWindow() > 0)
    keys = std::min(keys, 2 * (op.getWindow() + kTile) +
                              std::max<int64_t>(n.keys - n.queries, 0));
  if (op.getBlocks())
    keys = std::min(keys, (shapeOf(op.getBlocks())[3] + 2) *
                              std::max(op.getBlockSize(), kTile));
  return static_cast<double>(keys) * (op.getCausal() ? 0.5 : 1.0);
}

/// The work of one pass over the scores, with its two products, as if at the
/// rate of a large product.
template <typename Op>
double attentionFlops(Op op) {
  const Sizes n(op);
  const double slowdown = !op.getTiled() ? 1 : op.getMmaDepth() > 0 ? 3 : 30;
  return 2 * slowdown * countKeysVisited(op) *
         static_cast<double>(n.batch * n.heads * n.queries) *
         static_cast<double>(n.keySize + n.valueSize);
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
      getRandomKeys(), getBlocks(), getScale(), getCausal(), getDropout());
  for (const StringAttr name : {getWindowAttrName(), getBlockSizeAttrName()})
    if (const Attribute size = (*this)->getAttr(name))
      gradient->setAttr(name, size);
  for (const auto [tensor, result] : llvm::zip(tensors, gradient.getResults()))
    out.add(tensor, [&]() -> Value { return result; });
}

void AttentionOp::disableRandomness() {
  getRandomKeysMutable().clear();
  setDropout(0);
  if (!getBlocks() || getRandomBlocks() == 0)
    return;
  Builder b(*this);
  const Value lists = getBlocks();
  const Value isRandom = b.le(shapeOf(lists)[3] - getRandomBlocks(),
                              b.positions(shapeOf(lists), 3));
  const Value first = b.map(Function::Min, {lists, 0});
  getBlocksMutable().assign(b.select(isRandom, first, lists));
  removeRandomBlocksAttr();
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

/// All kernels keep one f32 per query. cuDNN also sums the query's gradient in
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
