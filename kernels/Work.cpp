#include "kernels/Work.h"

#include "kernels/attention/Contract.h"
#include "kernels/convolution/Contract.h"
#include "kernels/recurrence/Contract.h"

#include <algorithm>

namespace memopt {
namespace {

template <typename... Sizes>
double multiply(Sizes... sizes) {
  return (static_cast<double>(sizes) * ...);
}

/// A broadcast axis repeats what is stored once.
double countStoredBytes(const View &view) {
  double bytes = view.buffer == kSequence ? 0 : multiply(sizeOf(view.dtype));
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    if (view.strides[axis] != 0)
      bytes = multiply(bytes, view.shape[axis]);
  return bytes;
}

double countAttentionFlops(const AttentionForm &form) {
  double keys = multiply(form.keys, form.causal ? 0.5 : 1);
  if (form.window > 0)
    keys = std::min(keys,
                    multiply(2 * form.window + 1 +
                             std::max<int64_t>(form.keys - form.queries, 0)));
  if (form.blockSize > 0)
    keys = std::min(keys, multiply(form.listLength, form.blockSize));
  // The gradient has five products where the forward pass has two.
  return multiply(form.isGradient ? 5 : 2, form.batch, form.heads, form.queries,
                  keys, form.keySize + form.valueSize);
}

double countFlops(const Launch &launch) {
  const std::string &kernel = launch.kernel;
  if (kernel == "matmul") {
    const MatmulForm form(launch);
    return multiply(2, form.batch, form.rows, form.columns, form.depth);
  }
  if (kernel.starts_with("attention"))
    return countAttentionFlops(AttentionForm(launch));
  if (kernel.ends_with("convolution") || kernel == "filter_grad") {
    const ConvolutionForm form(launch);
    return multiply(2, form.batch, form.windows, form.taps, form.filters,
                    form.channels / form.groups);
  }
  if (kernel.starts_with("recurrence")) {
    const RecurrenceForm form(launch);
    return multiply(form.isGradient ? 4 : 2, form.steps, form.batch,
                    form.weightCount());
  }
  return 0;
}

} // namespace

Work::Work(const Launch &launch) {
  if (needsAwait(launch.kernel) || launch.kernel == kAwait)
    return;
  double read = 0;
  for (const auto &input : launch.inputs)
    read += countStoredBytes(*input);
  for (const auto &output : launch.outputs)
    bytes += countStoredBytes(*output);
  // A gather reads no more of its table than it writes.
  bytes += launch.kernel == "gather" ? std::min(read, bytes) : read;
  flops = countFlops(launch);
  isHalf = flops > 0 && sizeOf(launch.inputs[0]->dtype) == 2;
}

double Work::floorSeconds(const Program &program) const {
  const auto divide = [](double amount, double rate) {
    return rate > 0 ? amount / rate : 0;
  };
  return std::max(
      divide(bytes, program.bandwidth),
      divide(flops, isHalf ? program.half_flops : program.single_flops));
}

} // namespace memopt
