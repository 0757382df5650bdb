#ifndef MEMOPT_ANALYSIS_ACTIVITY_H
#define MEMOPT_ANALYSIS_ACTIVITY_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// The floats of an entry that depend on a trained parameter through floats.
/// Only these can have a gradient that is worth computing.
llvm::DenseSet<mlir::Value> findActiveValues(graph::EntryOp entry);

/// All values that depend on any parameter, trained or frozen, such as a
/// router's choices.
llvm::DenseSet<mlir::Value> findLearnedValues(graph::EntryOp entry);

} // namespace memopt

#endif
