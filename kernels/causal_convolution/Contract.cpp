#include "kernels/causal_convolution/Contract.h"

namespace memopt {

CausalConvolutionForm::CausalConvolutionForm(const Launch &launch)
    : job(launch.kernel == "causal_convolution"        ? Job::Output
          : launch.kernel == "causal_convolution_grad" ? Job::InputGradient
                                                       : Job::FilterGradient),
      hasSilu(flagAttribute(launch, "silu")) {
  const auto &inputs = launch.inputs;
  const View &input = *inputs[Signal];
  require(input.shape.size() == 3 && isFloat(input.dtype) &&
              countElements(input.shape) > 0,
          "takes floats of [batch, position, channel]");
  batch = input.shape[0];
  length = input.shape[1];
  channels = input.shape[2];
  taps = inputs[Filter]->shape.empty() ? 0 : inputs[Filter]->shape.back();
  require(taps > 0 && taps <= kMostTaps &&
              holdsFloats(*inputs[Filter], {channels, taps}) &&
              holdsFloats(*inputs[Bias], {channels}),
          "needs for each channel a bias, and a filter of at most ", kMostTaps,
          " taps");
  require(hasType(*inputs[Positions], {batch, length}, DType::I32),
          "needs i32 positions of [batch, position]");
  require(job == Job::Output ||
              hasType(*inputs[OutputGradient], input.shape, input.dtype),
          "needs the output's gradient in the input's type");
  const auto &outputs = launch.outputs;
  require(job == Job::FilterGradient
              ? hasType(*outputs[0], {channels, taps}, DType::F32) &&
                    hasType(*outputs[1], {channels}, DType::F32)
              : hasType(*outputs[0], input.shape, input.dtype),
          "has a result of the wrong type");
}

} // namespace memopt

namespace memopt::kernels::causal_convolution {
namespace {

void checkLayouts(const Launch &launch) {
  for (const auto &input : launch.inputs)
    require(input->shape.size() < 3 || hasDenseRows(*input),
            "needs the channels of a token to be dense");
}

int64_t countSlots(const Launch &launch) {
  const CausalConvolutionForm form(launch);
  return form.batch == 1 ? form.length : 0;
}

} // namespace

std::vector<Contract> listContracts() {
  const Contract forward = {
      .name = "causal_convolution",
      .inputs = {{"input"}, {"filter"}, {"bias"}, {"positions"}},
      .outputs = {{"result"}},
      .attributes = {{"silu", AttributeKind::Flag}},
      .checkShapes = decode<CausalConvolutionForm>,
      .checkLaunch = checkLayouts,
      .measureLeading = countSlots};
  Contract ofInput = forward;
  ofInput.name = "causal_convolution_grad";
  ofInput.inputs.push_back({"output_grad"});
  Contract ofFilter = ofInput;
  ofFilter.name = "causal_filter_grad";
  ofFilter.outputs = {{"filter_grad"}, {"bias_grad"}};
  return {forward, ofInput, ofFilter};
}

} // namespace memopt::kernels::causal_convolution
