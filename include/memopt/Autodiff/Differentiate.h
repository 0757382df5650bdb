#ifndef MEMOPT_AUTODIFF_DIFFERENTIATE_H
#define MEMOPT_AUTODIFF_DIFFERENTIATE_H

#include "memopt/Dialect/Graph/Builder.h"

#include "llvm/ADT/MapVector.h"

namespace memopt {

/// By the name of a parameter.
using Gradients = llvm::MapVector<mlir::StringAttr, mlir::Value>;

/// Appends to an entry the gradients of `result` for the trained parameters
/// that it depends on, starting from `cotangent`. An op on the way that has no
/// gradient rule is an error.
std::optional<Gradients> differentiate(graph::EntryOp entry, mlir::Value result,
                                       mlir::Value cotangent);

/// Leaves the forward values alone, with no tap between them.
void eraseCustomGradients(graph::EntryOp entry);

} // namespace memopt

#endif
