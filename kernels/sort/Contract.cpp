#include "kernels/sort/Contract.h"

namespace memopt::kernels::sort {
namespace {

void checkShapes(const Launch &launch) {
  const Dimensions &shape = launch.inputs[0]->shape;
  const View &positions = *launch.outputs[0];
  require(!shape.empty() && shape.back() <= INT32_MAX &&
              positions.shape == shape && positions.dtype == DType::I64,
          "gives an i64 for each key, in rows of fewer than 2^31");
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = "sort",
           .inputs = {{"keys"}},
           .outputs = {{"result"}},
           .attributes = {{"descending", AttributeKind::Flag}},
           .checkShapes = checkShapes,
           .checkLaunch = requireDense}};
}

} // namespace memopt::kernels::sort
