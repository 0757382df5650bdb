#ifndef MEMOPT_ANALYSIS_STORAGE_H
#define MEMOPT_ANALYSIS_STORAGE_H

#include "memopt/Dialect/Graph/Ops.h"
#include "memopt/Planning/Schedule.h"

namespace memopt {

/// A size, rounded up to the alignment of buffers.
int64_t alignSize(int64_t bytes);

/// The predicted time of a launch: its arithmetic or its memory traffic,
/// whichever is slower.
double estimateSeconds(graph::Kernel kernel, const Target &target);

/// 1, or for a loop all that it runs.
int64_t countLaunches(graph::Kernel kernel);

struct PersistentRegion {
  explicit PersistentRegion(mlir::ModuleOp module);

  /// The control block comes first.
  std::vector<std::pair<graph::VariableOp, int64_t>> offsets;
  int64_t size = 0;
};

/// A fused entry or loop body as the planner sees it. The first node writes the
/// inputs, the last reads the outputs, and each of the others is a kernel. A
/// loop's workspace holds the values of its body.
struct StorageModel {
  /// Fails, with a diagnostic, if the entry has ops that cannot run.
  static std::optional<StorageModel> build(mlir::Block &block,
                                           const Target &target);

  planning::Problem problem;
  /// By node; null for the first and the last.
  std::vector<graph::Kernel> kernels;
  /// By tensor: the values that lie in the transient region.
  std::vector<mlir::Value> values;
};

/// The assignment that a value is computed straight into, or null.
graph::AssignOp findAssignment(mlir::Value value);

} // namespace memopt

#endif
