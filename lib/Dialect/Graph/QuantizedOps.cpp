#include "format/Quantization.h"
#include "memopt/Dialect/Graph/Ops.h"

using namespace mlir;

namespace memopt::graph {

RankedTensorType getEncodedType(MLIRContext *context, Encoding encoding,
                                ArrayRef<int64_t> matrix) {
  static_assert(static_cast<int>(Encoding::Nf4WideScales) ==
                static_cast<int>(format::Encoding::Nf4WideScales));
  const Type byte = toElementType(DType::U8, context);
  if (encoding == Encoding::Plain || matrix.size() != 2 || matrix[0] <= 0 ||
      matrix[1] <= 0 || !isStorable(RankedTensorType::get(matrix, byte)))
    return nullptr;
  const QuantizedLayout layout(static_cast<format::Encoding>(encoding),
                               matrix[0], matrix[1]);
  return RankedTensorType::get(layout.bytes, byte);
}

bool DequantizeOp::isFleeting() { return true; }

} // namespace memopt::graph
