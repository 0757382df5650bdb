#include "kernels/dequantize/Contract.h"

namespace memopt {

QuantizedLayout readLayout(const Launch &launch, const View &stored,
                           int64_t rows, int64_t columns) {
  constexpr std::string_view kRule =
      "needs the bytes that encode its matrix of floats";
  const int64_t encoding = integerAttribute(launch, "encoding");
  require(encoding > 0 && encoding <= static_cast<int64_t>(Encoding::MAX),
          kRule);
  const QuantizedLayout layout(
      static_cast<Encoding>(encoding), rows, columns,
      Grouping::fromList(listAttribute(launch, "grouping")));
  require(stored.dtype == DType::U8 && stored.shape == Dimensions{layout.bytes},
          kRule);
  return layout;
}

static QuantizedLayout layoutOf(const Launch &launch) {
  const View &matrix = *launch.outputs[0];
  require(matrix.shape.size() == 2 && isFloat(matrix.dtype),
          "needs a matrix of floats as its result");
  return readLayout(launch, *launch.inputs[0], matrix.shape[0],
                    matrix.shape[1]);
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
           .attributes = {{"encoding", AttributeKind::Integer},
                          {"grouping", AttributeKind::Integers}},
           .checkShapes = decode<DequantizeForm>,
           .checkLaunch = checkLaunch}};
}

} // namespace memopt::kernels::dequantize
