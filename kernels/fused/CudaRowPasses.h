#ifndef MEMOPT_KERNELS_FUSED_CUDAROWPASSES_H
#define MEMOPT_KERNELS_FUSED_CUDAROWPASSES_H

#include "kernels/fused/Contract.h"

#include <optional>

namespace memopt::codegen {

/// Shares out the reductions of a row that must be read again for each pass.
/// Ops are given by their positions in the fused body.
class RowPasses {
public:
  RowPasses(const Launch &launch, const FusedForm &form);

  int count() const { return total; }
  /// How many passes must have ended before an op has its value.
  int neededBy(size_t op) const { return needed[op]; }
  std::vector<size_t> reductionsOf(int pass) const;

  /// If `op` sums exp(x - the row's maximum of x), that maximum. They share a
  /// pass, in which the sum is scaled down whenever the maximum grows.
  std::optional<size_t> findPeakOf(size_t op) const;

  /// Whether the first pass stores the result `op`, and later ones read it
  /// back. That is so if they then need no whole operand.
  bool keeps(size_t op) const { return kept[op]; }

private:
  void chooseKept(const Launch &launch, const FusedForm &form);

  const std::vector<std::unique_ptr<format::ScalarOpT>> &ops;
  std::vector<int> needed;
  std::vector<bool> kept;
  int total = 0;
};

} // namespace memopt::codegen

#endif
