#include "kernels/fp8/Contract.h"

namespace memopt {

RoundWeightForm::RoundWeightForm(const Launch &launch)
    : isTransposed(flagAttribute(launch, "transposed")) {
  const View &codes = *launch.outputs[0];
  require(codes.shape.size() == 2 && codes.dtype == DType::U8 &&
              codes.shape[0] % kFp8Run == 0 && codes.shape[1] % kFp8Run == 0 &&
              hasType(*launch.outputs[1], {1}, DType::F32),
          "gives a matrix of bytes whose sizes are multiples of ", kFp8Run,
          ", and one f32");
  rows = codes.shape[isTransposed ? 1 : 0];
  columns = codes.shape[isTransposed ? 0 : 1];
  if (integerAttribute(launch, "encoding") == 0)
    require(hasType(*launch.inputs[0], {rows, columns}, DType::BF16),
            "takes a matrix in bf16 with an element for each code");
  else
    layout = readLayout(launch, *launch.inputs[0], rows, columns);
}

} // namespace memopt

namespace memopt::kernels::fp8 {
namespace {

void checkWeight(const Launch &launch) {
  const View &stored = *launch.inputs[0];
  if (RoundWeightForm(launch).layout)
    require(isDense(stored) && offsetDivisorOf(stored) == 0,
            "needs bytes that start their buffer");
  else
    require(hasDenseRows(stored) && offsetDivisorOf(stored) % 8 == 0 &&
                stored.strides[0] % 8 == 0,
            "needs dense rows that start at multiples of 8 elements");
}

/// Only NF4's scales tell its largest weight, without a pass over the codes.
void countSecondPass(const Launch &launch, Work &work) {
  const RoundWeightForm form(launch);
  work.readBytes *= form.layout && form.layout->isNf4() ? 1 : 2;
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = "round_weight",
           .inputs = {{"stored"}},
           .outputs = {{"codes"}, {"scale"}},
           .attributes = {{"encoding", AttributeKind::Integer},
                          {"grouping", AttributeKind::Integers},
                          {"transposed", AttributeKind::Flag}},
           .checkShapes = decode<RoundWeightForm>,
           .checkLaunch = checkWeight,
           .amendWork = countSecondPass}};
}

} // namespace memopt::kernels::fp8
