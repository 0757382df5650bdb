#ifndef MEMOPT_TRANSFORMS_FUSE_FUSIONGROUPS_H
#define MEMOPT_TRANSFORMS_FUSE_FUSIONGROUPS_H

#include "memopt/Dialect/Graph/Ops.h"

namespace memopt {

/// Maps and reductions that can be one kernel, placed where the last one is.
struct FusionGroup {
  /// In program order.
  llvm::SmallVector<mlir::Operation *> members;
  /// The results that something outside the group reads, in the same order.
  llvm::SmallVector<mlir::Value> results;
  int64_t rows = 1;
  int64_t columns = 1;
  bool sumsColumns = false;
};

/// Puts each map and reduction of a block in one group.
std::vector<FusionGroup> findFusionGroups(mlir::Block &block);

inline bool isColumnSum(mlir::Operation *op) {
  auto reduce = llvm::dyn_cast<graph::ReduceOp>(op);
  return reduce && reduce.reduces(0);
}

} // namespace memopt

#endif
