// Ways to keep a GPU busy that cost memory beyond a plan's own. `limit` bounds
// the running figure.

#ifndef MEMOPT_DRIVER_OVERLAP_H
#define MEMOPT_DRIVER_OVERLAP_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace memopt {

/// Has a large batch uploaded during the step before its own, if the room for
/// that costs less time than the upload. `planFor` plans for a lower limit.
void overlapUpload(
    mlir::OwningOpRef<mlir::ModuleOp> &planned, int64_t limit,
    llvm::function_ref<mlir::OwningOpRef<mlir::ModuleOp>(int64_t)> planFor);

/// Lets independent kernels run side by side, if the plan has left the room.
void overlapKernels(mlir::ModuleOp planned, int64_t limit);

/// Packed rows launch their kernels directly, with each step's own sizes. Where
/// that would leave the GPU waiting, this gives a few sizes a CUDA graph each.
void recordSmallSteps(mlir::ModuleOp planned, int64_t limit);

} // namespace memopt

#endif
