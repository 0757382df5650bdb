#include "base/Error.h"
#include "format/Quantization.h"
#include "memopt/Dialect/Graph/Ops.h"

using namespace mlir;

namespace memopt::graph {

RankedTensorType getEncodedType(MLIRContext *context, Encoding encoding,
                                ArrayRef<int64_t> matrix,
                                ArrayRef<int64_t> grouping) {
  static_assert(static_cast<int>(Encoding::Uint8) ==
                static_cast<int>(format::Encoding::Uint8));
  const Type byte = toElementType(DType::U8, context);
  if (matrix.size() < 2 || matrix.size() > 3 ||
      *llvm::min_element(matrix) <= 0 ||
      !isStorable(RankedTensorType::get(matrix, byte)))
    return nullptr;
  try {
    const QuantizedLayout layout(static_cast<format::Encoding>(encoding),
                                 productOf(matrix.drop_back()), matrix.back(),
                                 Grouping::fromList(grouping));
    return RankedTensorType::get(layout.bytes, byte);
  } catch (const Error &) {
    return nullptr;
  }
}

bool DequantizeOp::isFleeting() { return true; }

} // namespace memopt::graph
