#include "kernels/pool/Contract.h"

#include <algorithm>

namespace memopt {

PoolForm::PoolForm(const Launch &launch)
    : isGradient(launch.kernel == "pool_grad") {
  const View &image = *(isGradient ? launch.outputs : launch.inputs)[0];
  const auto &pooled = isGradient ? launch.inputs : launch.outputs;
  decodeImages(image, *pooled[0]);
  const Dimensions &window = listAttribute(launch, "window");
  require(window.size() + 2 == image.shape.size() &&
              std::ranges::min(window) > 0 &&
              std::ranges::max(window) <= INT32_MAX &&
              pooled[0]->shape.back() == channels,
          "needs a window per axis, and keeps the channels");
  decodeWindows(launch, window);
  takesMaximum = findOperand(pooled, "choices") >= 0;
  const View &choices = *pooled.back();
  const int64_t bits =
      choices.dtype == DType::Bool ? 1 : 8 * sizeOf(choices.dtype);
  require(!takesMaximum ||
              (choices.shape == pooled[0]->shape && !isFloat(choices.dtype) &&
               (taps - 1) >> (bits - 1) == 0),
          "needs for each maximum an integer that can count its window");
}

} // namespace memopt

namespace memopt::kernels::pool {

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  const Contract forward = {
      .name = "pool",
      .inputs = {{"input"}},
      .outputs = {{"output"}, {"choices", Arity::Optional}},
      .attributes = {{"window", Integers},
                     {"strides", Integers},
                     {"dilations", Integers},
                     {"padding", Integers}},
      .checkShapes = decode<PoolForm>,
      .checkLaunch = requireDense};
  Contract backward = forward;
  backward.name = "pool_grad";
  backward.inputs = {{"output_grad"}, {"choices", Arity::Optional}};
  backward.outputs = {{"result"}};
  return {forward, backward};
}

} // namespace memopt::kernels::pool
