#ifndef MEMOPT_TRANSFORMS_FUSE_THINPRODUCTS_H
#define MEMOPT_TRANSFORMS_FUSE_THINPRODUCTS_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// Whether it multiplies two matrices as they are, and adds nothing.
bool isPlainProduct(graph::MatmulOp product);

/// Moves what needs the results of `early` to just after `last`, so that one op
/// in that place can give them. Refuses if `last` needs them, or if a kernel
/// with a large result would move.
bool sinkReaders(llvm::ArrayRef<mlir::Operation *> early,
                 mlir::Operation *last);

} // namespace memopt

#endif
