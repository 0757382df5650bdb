#include "kernels/dequantize/Contract.h"

namespace memopt {

static QuantizedLayout layoutOf(const Launch &launch) {
  constexpr std::string_view kRule =
      "needs the bytes that encode its matrix of floats";
  const View &stored = *launch.inputs[0];
  const View &matrix = *launch.outputs[0];
  const int64_t encoding = integerAttribute(launch, "encoding");
  require(matrix.shape.size() == 2 && isFloat(matrix.dtype) && encoding > 0 &&
              encoding <= static_cast<int64_t>(Encoding::MAX),
          kRule);
  const QuantizedLayout layout(static_cast<Encoding>(encoding), matrix.shape[0],
                               matrix.shape[1]);
  require(stored.dtype == DType::U8 && stored.shape == Dimensions{layout.bytes},
          kRule);
  return layout;
}

DequantizeForm::DequantizeForm(const Launch &launch)
    : QuantizedLayout(layoutOf(launch)) {}

} // namespace memopt

namespace memopt::kernels::dequantize {
namespace {

void checkLaunch(const Launch &launch) {
  const View &stored = *launch.inputs[0];
  require(isDense(stored) && stored.offset == 0 && stored.step == 0,
          "needs bytes that start their buffer");
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = "dequantize",
           .inputs = {{"stored"}},
           .outputs = {{"result"}},
           .attributes = {{"encoding", AttributeKind::Integer}},
           .checkShapes = decode<DequantizeForm>,
           .checkLaunch = checkLaunch}};
}

} // namespace memopt::kernels::dequantize
