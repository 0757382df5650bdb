#ifndef MEMOPT_KERNELS_FUSED_CONTRACT_H
#define MEMOPT_KERNELS_FUSED_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

/// A scalar body run over `rows` x `columns` elements in row-major order. A
/// shortened launch runs fewer rows, or if it has only one, fewer columns.
struct FusedForm {
  explicit FusedForm(const Launch &launch);

  enum class Level : uint8_t {
    /// One value per row.
    Row,
    /// One value per element.
    Element,
    /// One sum per column and part.
    Column,
  };

  /// Whether an input or output has one value per element, not one per row.
  bool isPerElement(const View &view) const;

  int64_t rows = 0;
  int64_t columns = 0;
  /// A column has this many partial sums.
  int64_t parts = 0;
  std::vector<Level> levels;
  bool reducesRows = false;
  bool sumsColumns = false;
};

inline bool isRowReduction(const format::ScalarOpT &op) {
  return op.name.starts_with("row_");
}

} // namespace memopt

#endif
