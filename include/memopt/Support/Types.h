#ifndef MEMOPT_SUPPORT_TYPES_H
#define MEMOPT_SUPPORT_TYPES_H

#include "base/DType.h"

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"

namespace memopt {

using Shape = llvm::SmallVector<int64_t, 4>;

mlir::Type toElementType(DType dtype, mlir::MLIRContext *context);
std::optional<DType> toDType(mlir::Type element);

inline mlir::ShapedType typeOf(mlir::Value value) {
  return llvm::cast<mlir::ShapedType>(value.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) {
  return typeOf(value).getShape();
}
inline int64_t rankOf(mlir::Value value) { return typeOf(value).getRank(); }
inline int64_t countOf(mlir::Value value) {
  return typeOf(value).getNumElements();
}
inline mlir::Type elementOf(mlir::Value value) {
  return typeOf(value).getElementType();
}
inline bool isFloat(mlir::Value value) {
  return llvm::isa<mlir::FloatType>(elementOf(value));
}

int64_t bytesOf(mlir::ShapedType type);

/// Whether a type is a tensor that the runtime can hold: static, not empty, of
/// a known element type, and with a size far from overflowing.
bool isStorable(mlir::Type type);

inline int64_t productOf(llvm::ArrayRef<int64_t> sizes) {
  return mlir::ShapedType::getNumElements(sizes);
}

} // namespace memopt

#endif
