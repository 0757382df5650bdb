#include "memopt/Dialect/Graph/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

#include "memopt/Dialect/Graph/Dialect.cpp.inc"
#include "memopt/Dialect/Graph/Enums.cpp.inc"
#include "memopt/Dialect/Graph/Interfaces.cpp.inc"

#define GET_OP_CLASSES
#include "memopt/Dialect/Graph/Ops.cpp.inc"

void memopt::graph::GraphDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "memopt/Dialect/Graph/Ops.cpp.inc"
      >();
}
