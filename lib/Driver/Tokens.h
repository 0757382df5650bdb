#ifndef MEMOPT_DRIVER_TOKENS_H
#define MEMOPT_DRIVER_TOKENS_H

#include "memopt/Driver/Pipeline.h"

namespace memopt {

/// How many tokens the steps of packed rows have, by the options.
class StepTokens {
public:
  /// Throws Error.
  StepTokens(mlir::ModuleOp adapted, const PlanOptions &options);

  /// The sizes of a micro-batch that are worth a plan: from one that holds any
  /// step, to one that holds just the longest row.
  std::vector<int64_t> listSlots() const;
  PackRowsOptions describePacking(int64_t slots) const;

private:
  int64_t rows = 0;
  int64_t length = 0;
  int64_t ranks = 1;
  double labelShare = 1;
  /// Of a whole batch.
  int64_t most = 0;
  /// On one rank.
  int64_t mostOnRank = 0;
  double mean = 0;
  double deviation = 0;
  int64_t usualLength = 0;
};

} // namespace memopt

#endif
