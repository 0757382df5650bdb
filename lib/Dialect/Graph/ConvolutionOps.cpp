// The rules of a convolution and of its two gradients. All three relate an
// image, a filter and an output, and differ in which one they compute.

#include "Windows.h"
#include "base/Error.h"

using namespace mlir;

namespace memopt::graph {
namespace {

constexpr int64_t kNone = LoopAxis::kNone;

/// A cuDNN handle beside attention's, and the kernels that it loads.
constexpr int64_t kCudnnConvolutionBytes = 16 * kMiB;

struct Tensors {
  explicit Tensors(ConvolutionOp op)
      : image(op.getInput()), filter(op.getFilter()), output(op.getResult()) {}
  explicit Tensors(TransposedConvolutionOp op)
      : image(op.getResult()), filter(op.getFilter()), output(op.getInput()) {}
  explicit Tensors(FilterGradOp op)
      : image(op.getInput()), filter(op.getResult()),
        output(op.getOutputGrad()) {}

  Value image, filter, output;
};

template <typename Op>
LogicalResult verifyConvolution(Op op, Value bias = {}) {
  const Tensors n(op);
  if (failed(verifyWindows(op, n.image, n.output)))
    return failure();
  const ArrayRef<int64_t> filter = shapeOf(n.filter);
  const int64_t channels = shapeOf(n.image).back();
  if (rankOf(n.filter) != rankOf(n.image) || op.getGroups() <= 0 ||
      channels % op.getGroups() != 0 || filter[0] % op.getGroups() != 0 ||
      filter.back() != channels / op.getGroups() ||
      filter[0] != shapeOf(n.output).back())
    return op.emitOpError("needs a filter of [output channel, position..., "
                          "input channel of the group]");
  for (size_t axis = 1; axis + 1 < filter.size(); ++axis) {
    const int64_t room = shapeOf(n.image)[axis] +
                         2 * op.getPadding()[axis - 1] -
                         (filter[axis] - 1) * op.getDilations()[axis - 1] - 1;
    if (room < 0 ||
        shapeOf(n.output)[axis] != room / op.getStrides()[axis - 1] + 1)
      return op.emitOpError("needs one output position per window that fits");
  }
  if (bias && shapeOf(bias) != op.getType().getShape().take_back())
    return op.emitOpError("needs a bias with a value per channel");
  return success();
}

/// An op of the family with the window of `op`.
template <typename Made, typename Op>
Value makeLike(Builder &b, Op op, Value like, Value first, Value second) {
  NamedAttrList window;
  op->getName().populateInherentAttrs(op, window);
  return b.make<Made>(like.getType(), ValueRange{first, second},
                      window.getAttrs());
}

template <typename Op>
Value separateBias(Builder &b, Op op) {
  if (!op.getBias())
    return nullptr;
  return b.add(
      makeLike<Op>(b, op, op.getResult(), op.getInput(), op.getFilter()),
      op.getBias());
}

template <typename Op>
void differentiateBias(Builder &b, Op op, Value cotangent, Cotangents &out) {
  if (op.getBias())
    out.add(op.getBias(), [&] { return sumPerChannel(b, cotangent); });
}

template <typename Op>
SmallVector<LoopAxis> batchAxisOf(Op op) {
  LoopAxis batch{Shape(op->getNumOperands(), kNone), {0}, shapeOf(op)[0]};
  batch.operands[0] = 0;
  return {batch};
}

/// cuDNN takes the best engine that fits the cap. On tensor cores it needs room
/// for partial sums of a filter's gradient, and for a copy of a tensor whose
/// channels it must pad. Its other engines may copy all three to another order.
template <typename Op>
void capWorkspace(Op op, const Target &target) {
  const Tensors n(op);
  const int64_t partialBytes = 4 * countOf(n.filter);
  int64_t cap = 2 * kMiB + 2 * partialBytes;
  if (isa<FilterGradOp>(op))
    cap += std::min(32 * kMiB, 256 * partialBytes);
  const bool isPlain = op.getGroups() == 1 && !elementOf(n.image).isF32();
  const auto pad = [](int64_t size) { return (size + 7) / 8 * 8; };
  for (const Value tensor : {n.image, n.filter, n.output}) {
    const int64_t channels = shapeOf(tensor).back();
    if (!isPlain || channels != pad(channels))
      cap += bytesOf(typeOf(tensor)) / channels * pad(channels);
  }
  op.setWorkspace(target.isGpu() ? cap : 0);
}

template <typename Op>
double convolutionFlops(Op op) {
  const Tensors n(op);
  return 2.0 * static_cast<double>(countOf(n.output)) *
         static_cast<double>(productOf(shapeOf(n.filter).drop_front()));
}

} // namespace

#define MEMOPT_CONVOLUTION_KERNEL(Op)                                          \
  bool Op::acceptsLayout(unsigned /*operand*/, const Layout &layout) {         \
    return isDenseAndAligned(layout);                                          \
  }                                                                            \
  void Op::specialize(const Target &target) { capWorkspace(*this, target); }   \
  int64_t Op::getWorkspaceBytes() { return getWorkspace(); }                   \
  int64_t Op::getLibraryBytes() { return kCudnnConvolutionBytes; }             \
  double Op::getFlops() { return convolutionFlops(*this); }

MEMOPT_CONVOLUTION_KERNEL(ConvolutionOp)
MEMOPT_CONVOLUTION_KERNEL(TransposedConvolutionOp)
MEMOPT_CONVOLUTION_KERNEL(FilterGradOp)

LogicalResult ConvolutionOp::verify() {
  return verifyConvolution(*this, getBias());
}

void ConvolutionOp::differentiate(Builder &b, Value cotangent,
                                  Cotangents &out) {
  const Value narrow = b.cast(cotangent, elementOf(getInput()));
  differentiateBias(b, *this, cotangent, out);
  // The filter's gradient comes first, since it frees the saved activation.
  out.add(getFilter(), [&] {
    return makeLike<FilterGradOp>(b, *this, getFilter(), getInput(), narrow);
  });
  out.add(getInput(), [&] {
    return makeLike<TransposedConvolutionOp>(b, *this, getInput(), narrow,
                                             getFilter());
  });
}

Value ConvolutionOp::decompose(Builder &b) { return separateBias(b, *this); }

SmallVector<LoopAxis> ConvolutionOp::getLoopAxes() {
  return batchAxisOf(*this);
}

PrecisionRule ConvolutionOp::getPrecisionRule() {
  return PrecisionRule::Narrow;
}

LogicalResult TransposedConvolutionOp::verify() {
  return verifyConvolution(*this, getBias());
}

void TransposedConvolutionOp::differentiate(Builder &b, Value cotangent,
                                            Cotangents &out) {
  const Value narrow = b.cast(cotangent, elementOf(getInput()));
  differentiateBias(b, *this, cotangent, out);
  out.add(getFilter(), [&] {
    return makeLike<FilterGradOp>(b, *this, getFilter(), narrow, getInput());
  });
  out.add(getInput(), [&] {
    return makeLike<ConvolutionOp>(b, *this, getInput(), narrow, getFilter());
  });
}

Value TransposedConvolutionOp::decompose(Builder &b) {
  return separateBias(b, *this);
}

SmallVector<LoopAxis> TransposedConvolutionOp::getLoopAxes() {
  return batchAxisOf(*this);
}

PrecisionRule TransposedConvolutionOp::getPrecisionRule() {
  return PrecisionRule::Narrow;
}

LogicalResult FilterGradOp::verify() { return verifyConvolution(*this); }

SmallVector<LoopAxis> FilterGradOp::getLoopAxes() {
  return {{{0, 0}, {kNone}, shapeOf(getInput())[0]}};
}

} // namespace memopt::graph
