#ifndef MEMOPT_DIALECT_GRAPH_OPS_H
#define MEMOPT_DIALECT_GRAPH_OPS_H

#include "memopt/Dialect/Graph/Interfaces.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/ADT/BitVector.h"

#include "memopt/Dialect/Graph/Dialect.h.inc"
#include "memopt/Dialect/Graph/Enums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "memopt/Dialect/Graph/Attributes.h.inc"

#define GET_OP_CLASSES
#include "memopt/Dialect/Graph/Ops.h.inc"

namespace memopt::graph {

/// Of a kernel or a loop that `memopt-skip-unused-slots` has shortened; or
/// null.
ExtentAttr getExtent(mlir::Operation *op);
/// Null removes it.
void setExtent(mlir::Operation *op, ExtentAttr extent);

/// The bytes of a quantized [outputs, inputs] or [experts, outputs, inputs];
/// null if that has no such encoding.
mlir::RankedTensorType getEncodedType(mlir::MLIRContext *context,
                                      Encoding encoding,
                                      llvm::ArrayRef<int64_t> matrix,
                                      llvm::ArrayRef<int64_t> grouping = {});

} // namespace memopt::graph

#endif
