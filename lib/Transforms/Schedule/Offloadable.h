#ifndef MEMOPT_TRANSFORMS_SCHEDULE_OFFLOADABLE_H
#define MEMOPT_TRANSFORMS_SCHEDULE_OFFLOADABLE_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// The variables of a fused module that could live on the host.
struct Offloadable {
  explicit Offloadable(mlir::ModuleOp module);

  /// Frozen tables that are only looked up, which costs next to nothing.
  std::vector<graph::VariableOp> tables;
  /// Optimizer state and trained tables, which cross twice in every step.
  std::vector<graph::VariableOp> updated;
};

int64_t sumBytes(llvm::ArrayRef<graph::VariableOp> variables);

} // namespace memopt

#endif
