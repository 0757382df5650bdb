#ifndef MEMOPT_DIALECT_GRAPH_WINDOWS_H
#define MEMOPT_DIALECT_GRAPH_WINDOWS_H

// What the ops on images share, and recurrences with them.

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt::graph {

/// These kernels load 16 bytes at a time.
inline bool isDenseAndAligned(const Layout &layout) {
  return layout.isDense() && layout.offsetDivisor() % 8 == 0;
}

/// The sum over all axes but the last, as a vector.
inline mlir::Value sumPerChannel(Builder &b, mlir::Value image) {
  const Shape others = llvm::to_vector<4>(llvm::seq(rankOf(image) - 1));
  return b.reshape(b.reduce(Reduction::Sum, image, others),
                   shapeOf(image).back());
}

} // namespace memopt::graph

#endif
