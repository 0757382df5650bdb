#include "kernels/selective_scan/Contract.h"

namespace memopt {

SelectiveScanForm::SelectiveScanForm(const Launch &launch)
    : isGradient(launch.kernel == "selective_scan_grad") {
  const auto &inputs = launch.inputs;
  const View &input = *inputs[Signal];
  require(input.shape.size() == 3 && isFloat(input.dtype) &&
              countElements(input.shape) > 0 &&
              holdsFloats(*inputs[Step], input.shape),
          "takes an input and steps of [batch, position, channel]");
  batch = input.shape[0];
  length = input.shape[1];
  channels = input.shape[2];
  features = inputs[Decay]->shape.empty() ? 0 : inputs[Decay]->shape.back();
  const Dimensions probes = {batch, length, features};
  require(features > 0 && features <= kMostFeatures &&
              holdsFloats(*inputs[Decay], {channels, features}) &&
              holdsFloats(*inputs[Key], probes) &&
              holdsFloats(*inputs[Query], probes),
          "needs decays of [channel, feature], and keys and queries of [batch, "
          "position, feature], with at most ",
          kMostFeatures, " features");
  require(hasType(*inputs[Positions], {batch, length}, DType::I32),
          "needs i32 positions of [batch, position]");
  const auto &outputs = launch.outputs;
  require(hasType(*outputs[0], input.shape, input.dtype),
          "needs a result of the input's type");
  require(
      !isGradient ||
          (holdsFloats(*inputs[OutputGradient], input.shape) &&
           hasType(*outputs[Step], input.shape, inputs[Step]->dtype) &&
           hasType(*outputs[Key], probes, DType::F32) &&
           hasType(*outputs[Query], probes, DType::F32) &&
           hasType(*outputs[Decay], {batch, channels, features}, DType::F32)),
      "needs each gradient to suit its tensor, and the decays' by row");
}

} // namespace memopt

namespace memopt::kernels::selective_scan {
namespace {

void amendWork(const Launch &launch, Work &work) {
  const SelectiveScanForm form(launch);
  // It has no products for tensor cores, and an exponential for each feature.
  work.flops = realProduct(form.isGradient ? 24 : 6, form.batch, form.length,
                           form.channels, form.features);
  work.isHalf = false;
  work.slowdown = 8;
}

int64_t countSlots(const Launch &launch) {
  const SelectiveScanForm form(launch);
  return form.batch == 1 ? form.length : 0;
}

} // namespace

std::vector<Contract> listContracts() {
  const Contract forward = {
      .name = "selective_scan",
      .inputs =
          {{"input"}, {"step"}, {"key"}, {"query"}, {"decay"}, {"positions"}},
      .outputs = {{"result"}},
      .checkShapes = decode<SelectiveScanForm>,
      .amendWork = amendWork,
      .measureLeading = countSlots};
  Contract backward = forward;
  backward.name = "selective_scan_grad";
  backward.inputs.push_back({"output_grad"});
  backward.outputs = {{"input_grad"},
                      {"step_grad"},
                      {"key_grad"},
                      {"query_grad"},
                      {"decay_grad"}};
  return {forward, backward};
}

} // namespace memopt::kernels::selective_scan
