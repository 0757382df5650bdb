#include "kernels/reduction/Contract.h"

namespace memopt::kernels::reduction {
namespace {

void checkCumulativeSum(const Launch &launch) {
  const Dimensions &shape = launch.inputs[0]->shape;
  require(!shape.empty() && shape == launch.outputs[0]->shape,
          "needs an input of its own shape, with an axis");
}

void checkSquaredNorm(const Launch &launch) {
  require(!launch.inputs.empty() && launch.inputs.size() <= kMostNormInputs,
          "takes 1 to ", kMostNormInputs, " tensors");
  const View &result = *launch.outputs[0];
  require(result.shape.empty() && result.dtype == DType::F32,
          "gives an f32 scalar");
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = kCumulativeSum,
           .inputs = {{"input"}},
           .outputs = {{"result"}},
           .attributes = {{"reverse", AttributeKind::Flag}},
           .checkShapes = checkCumulativeSum,
           .checkLaunch = requireDense},
          {.name = kSquaredNorm,
           .inputs = {{"inputs", Arity::Many}},
           .outputs = {{"result"}},
           .checkShapes = checkSquaredNorm,
           .checkLaunch = requireDense}};
}

} // namespace memopt::kernels::reduction
