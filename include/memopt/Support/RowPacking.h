#ifndef MEMOPT_SUPPORT_ROWPACKING_H
#define MEMOPT_SUPPORT_ROWPACKING_H

#include "mlir/IR/BuiltinOps.h"

#include <optional>
#include <string>
#include <vector>

namespace memopt {

/// How a module's rows lie end to end. Program.fbs describes the fields that
/// its table `Packing` has too.
struct RowPacking {
  /// Nothing where rows are padded. Throws Error.
  static std::optional<RowPacking> of(mlir::ModuleOp module);
  void attachTo(mlir::ModuleOp module) const;

  /// On each rank.
  int64_t microBatches = 1;
  int64_t slots = 0;
  int64_t length = 0;
  std::string labels;
  int64_t labelShift = 0;
  std::vector<int64_t> recorded;
  /// The micro-batches of a usual step, and what each of them holds.
  double usualTurns = 1;
  double usualTokens = 0;
  double usualLabels = 0;
};

} // namespace memopt

#endif
