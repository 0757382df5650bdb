#ifndef MEMOPT_KERNELS_THIN_PAIR_CONTRACT_H
#define MEMOPT_KERNELS_THIN_PAIR_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

/// A matrix [rows, columns] times [columns, rank], and its transpose times
/// [rows, rank].
struct ThinPairForm {
  explicit ThinPairForm(const Launch &launch);

  /// A GPU's thread holds sums for the whole rank.
  static bool suits(int64_t columns, int64_t rank) {
    return columns % 8 == 0 && rank % 8 == 0 && rank <= 32;
  }

  /// On a GPU, each block takes a band of rows in a strip of these columns, and
  /// leaves its parts of both results in the workspace.
  static constexpr int64_t kStripColumns = 512;
  int64_t countStrips() const { return ceilDiv(columns, kStripColumns); }
  int64_t countBands() const;
  int64_t measureWorkspace() const;

  int64_t rows = 0;
  int64_t columns = 0;
  int64_t rank = 0;
  /// Whether the second result is [rank, columns].
  bool isTransposed = false;
};

} // namespace memopt

#endif
