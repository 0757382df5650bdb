#ifndef MEMOPT_DIALECT_GRAPH_LAUNCHES_H
#define MEMOPT_DIALECT_GRAPH_LAUNCHES_H

#include "kernels/Contract.h"
#include "memopt/Dialect/Graph/Ops.h"

namespace memopt::graph {

/// The launch that a kernel stands for, with the names and attributes of its
/// contract. Its views lie nowhere yet. Until the kernel accepts its operands'
/// layouts, take them to be Layout::dense.
Launch
describeLaunch(Kernel kernel,
               llvm::function_ref<Layout(mlir::Value)> findLayout = layoutOf);

/// The shape and strides that a kernel sees. A fused one goes by position, so
/// its axes are just the layout's factors.
std::pair<Shape, Shape> findAxes(mlir::Value value, const Layout &layout,
                                 bool byPosition);

/// MLIR's attribute as a launch has it; a unit is a flag that is set.
std::unique_ptr<format::AttributeT> toLaunchAttribute(llvm::StringRef name,
                                                      mlir::Attribute value);

} // namespace memopt::graph

#endif
