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
    : QuantizedLayout(layoutOf(launch)) {
  if (launch.inputs.size() == 1)
    return;
  const DType dtype = launch.outputs[0]->dtype;
  const Dimensions &first = launch.inputs[1]->shape;
  rank = first.empty() ? 0 : first.back();
  scale = static_cast<float>(realAttribute(launch, "scale"));
  require(
      launch.inputs.size() == 3 && sizeOf(dtype) == 2 && rank > 0 &&
          hasType(*launch.inputs[1], {rows, rank}, dtype) &&
          hasType(*launch.inputs[2], {rank, columns}, dtype) &&
          suitsFactors(rank, columns),
      "takes factors [rows, rank] and [rank, columns] in its result's 16 bits, "
      "where the rank is a multiple of 4 up to 64, and the columns of 8");
}

} // namespace memopt

namespace memopt::kernels::dequantize {
namespace {

void checkLaunch(const Launch &launch) {
  for (const auto &input : launch.inputs)
    require(isDense(*input) && input->offset == 0 && input->step == 0,
            "needs dense operands that start their buffers");
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = "dequantize",
           .inputs = {{"stored"}, {"factors", Arity::Many}},
           .outputs = {{"result"}},
           .attributes = {{"encoding", AttributeKind::Integer},
                          {"grouping", AttributeKind::Integers},
                          {"scale", AttributeKind::Real}},
           .checkShapes = decode<DequantizeForm>,
           .checkLaunch = checkLaunch}};
}

} // namespace memopt::kernels::dequantize
