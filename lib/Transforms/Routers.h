#ifndef MEMOPT_TRANSFORMS_ROUTERS_H
#define MEMOPT_TRANSFORMS_ROUTERS_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// The last products before the choices of experts. Needs an entry without
/// loops.
llvm::DenseSet<mlir::Operation *> findRouters(graph::EntryOp entry);

} // namespace memopt

#endif
