#ifndef MEMOPT_ANALYSIS_ACTIVITY_H
#define MEMOPT_ANALYSIS_ACTIVITY_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// The floats of an entry that depend on a trained parameter through floats.
/// Only these can have a gradient that is worth computing.
llvm::DenseSet<mlir::Value> findActiveValues(graph::EntryOp entry);

/// The same for any parameter, trained or frozen.
llvm::DenseSet<mlir::Value> findLearnedValues(graph::EntryOp entry);

} // namespace memopt

#endif
