#include "memopt/Dialect/Graph/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "memopt/Dialect/Graph/Dialect.cpp.inc"
#include "memopt/Dialect/Graph/Enums.cpp.inc"
#include "memopt/Dialect/Graph/Interfaces.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "memopt/Dialect/Graph/Attributes.cpp.inc"

#define GET_OP_CLASSES
#include "memopt/Dialect/Graph/Ops.cpp.inc"

namespace memopt::graph {

void GraphDialect::initialize() {
  // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape)
  addAttributes<ExtentAttr>();
  addOperations<
#define GET_OP_LIST
#include "memopt/Dialect/Graph/Ops.cpp.inc"
      >();
}

constexpr StringLiteral kExtent = "graph.extent";

ExtentAttr getExtent(Operation *op) {
  return dyn_cast_or_null<ExtentAttr>(op->getDiscardableAttr(kExtent));
}

void setExtent(Operation *op, ExtentAttr extent) {
  if (extent)
    op->setDiscardableAttr(kExtent, extent);
  else
    op->removeDiscardableAttr(kExtent);
}

} // namespace memopt::graph
