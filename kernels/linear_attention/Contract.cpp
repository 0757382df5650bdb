#include "kernels/linear_attention/Contract.h"

#include <algorithm>
#include <cmath>

namespace memopt {

LinearAttentionForm::LinearAttentionForm(const Launch &launch)
    : isGradient(launch.kernel == "linear_attention_grad"),
      isDelta(flagAttribute(launch, "delta")),
      scale(static_cast<float>(realAttribute(launch, "scale"))),
      mmaDepth(integerAttribute(launch, "mma_depth")),
      sharedBytes(integerAttribute(launch, "shared_bytes")) {
  const auto &inputs = launch.inputs;
  const Dimensions &keys = inputs[Key]->shape;
  const Dimensions &values = inputs[Value]->shape;
  require(keys.size() == 4 && values.size() == 4 && countElements(keys) > 0 &&
              countElements(values) > 0,
          "takes tensors of [batch, position, head, feature]");
  batch = values[0];
  length = values[1];
  heads = values[2];
  valueSize = values[3];
  keyHeads = keys[2];
  keySize = keys[3];
  dtype = inputs[Value]->dtype;
  require(isFloat(dtype) && keys[0] == batch && keys[1] == length &&
              heads % keyHeads == 0 && inputs[Key]->dtype == dtype &&
              hasType(*inputs[Query], keys, dtype),
          "needs queries and keys that suit the values");
  const Dimensions gates = {batch, length, heads};
  const Dimensions states = {batch, heads, keySize, valueSize};
  const Dimensions perHead = {batch, length, heads, keySize};
  isByFeature = inputs[Decay]->shape.size() == 4;
  const Dimensions &decays = isByFeature ? perHead : gates;
  require(holdsFloats(*inputs[Decay], decays) &&
              holdsFloats(*inputs[Rate], gates),
          "needs rates of [batch, position, head], and a decay for each, or "
          "for each of its key features");
  require(holdsFloats(*inputs[State], states) &&
              hasType(*launch.outputs.back(), states, DType::F32),
          "needs states of [batch, head, key feature, value feature]");
  require(std::isfinite(scale), "needs a finite scale");
  require(hasType(isGradient ? *inputs[OutputGradient] : *launch.outputs[0],
                  values, dtype),
          "needs an output of the values' type");
  if (!isGradient)
    return;
  const auto &outputs = launch.outputs;
  require(holdsFloats(*inputs[LastStateGradient], states) &&
              hasType(*outputs[Query], perHead, dtype) &&
              hasType(*outputs[Key], perHead, dtype) &&
              hasType(*outputs[Value], values, dtype) &&
              hasType(*outputs[Decay], decays, DType::F32) &&
              hasType(*outputs[Rate], gates, DType::F32),
          "needs each gradient to suit its tensor, with every head of values");
}

} // namespace memopt

namespace memopt::kernels::linear_attention {
namespace {

/// The time that the GPU's kernels take, over that of a large product with as
/// many flops. A sweep with few blocks leaves most of the chip idle.
double priceKernels(const LinearAttentionForm &form) {
  constexpr double kBusyBlocks = 64;
  const double idling =
      std::max(1.0, kBusyBlocks / realProduct(form.batch, form.heads,
                                              ceilDiv(form.valueSize, 64)));
  const double ofProducts =
      form.mmaDepth > 0 || form.dtype == DType::F32 ? 10 : 60;
  return (form.isByFeature ? 2.5 : 1) * ofProducts * (1 + idling) / 2;
}

void amendWork(const Launch &launch, Work &work) {
  const LinearAttentionForm form(launch);
  // Each token reads and writes the state. The delta rule reads it once more.
  const double products = (form.isDelta ? 3 : 2) * (form.isGradient ? 3 : 1);
  work.flops = realProduct(2, products, form.batch, form.length, form.heads,
                           form.keySize, form.valueSize);
  work.slowdown = form.sharedBytes == 0 ? 8 : priceKernels(form);
  if (form.sharedBytes > 0 && form.mmaDepth == 0)
    work.slowPath = form.dtype == DType::F32
                        ? "linear attention in fp32 runs without tensor cores"
                        : "this card has no tensor cores that linear attention "
                          "can use";
}

void checkLayouts(const Launch &launch) {
  using enum LinearAttentionForm::Input;
  for (const size_t input : {Query, Key, Value, Decay, OutputGradient})
    require(input >= launch.inputs.size() ||
                launch.inputs[input]->shape.size() < 4 ||
                hasDenseRows(*launch.inputs[input]),
            "needs the features of a head to be dense");
}

int64_t countSlots(const Launch &launch) {
  const LinearAttentionForm form(launch);
  return form.batch == 1 ? form.length : 0;
}

} // namespace

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  const Contract forward = {
      .name = "linear_attention",
      .inputs = {{"query"}, {"key"}, {"value"}, {"decay"}, {"rate"}, {"state"}},
      .outputs = {{"output"}, {"last_state"}},
      .attributes = {{"scale", Real},
                     {"delta", Flag},
                     {"mma_depth", Integer},
                     {"shared_bytes", Integer}},
      .checkShapes = decode<LinearAttentionForm>,
      .checkLaunch = checkLayouts,
      .amendWork = amendWork,
      .measureLeading = countSlots};
  Contract backward = forward;
  backward.name = "linear_attention_grad";
  backward.inputs.insert(backward.inputs.end(),
                         {{"output_grad"}, {"last_state_grad"}});
  backward.outputs = {{"query_grad"}, {"key_grad"},  {"value_grad"},
                      {"decay_grad"}, {"rate_grad"}, {"state_grad"}};
  return {forward, backward};
}

} // namespace memopt::kernels::linear_attention
