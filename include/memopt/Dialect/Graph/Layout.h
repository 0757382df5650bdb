#ifndef MEMOPT_DIALECT_GRAPH_LAYOUT_H
#define MEMOPT_DIALECT_GRAPH_LAYOUT_H

#include "memopt/Support/Types.h"

namespace memopt::graph {

struct Factor {
  int64_t size;
  int64_t stride;
  bool operator==(const Factor &) const = default;
};

/// Outermost first. None has size 1, and no two neighbours could be one.
using Factors = llvm::SmallVector<Factor, 2>;

Factors mergeFactors(llvm::ArrayRef<Factor> factors);

/// Where a value's elements lie in the storage of `root`.
///
/// An axis is a list of factors, not one stride, so a reshape may merge axes
/// that are apart in memory and a later one may split them again with no copy.
struct Layout {
  mlir::Value root;
  int64_t offset = 0;
  llvm::SmallVector<Factors, 4> axes;
  /// What each turn of the enclosing loop adds to the offset.
  int64_t step = 0;
  /// What each rank before this one adds.
  int64_t rankStep = 0;

  /// Row-major storage of the value itself.
  static Layout dense(mlir::Value root);

  /// The largest number that divides the offset in every turn and rank.
  int64_t offsetDivisor() const;
  /// One of `count` equal runs of an axis, which `stride` then moves between,
  /// if strides can express that.
  std::optional<Layout> takeRun(int64_t axis, int64_t count,
                                int64_t Layout::*stride) const;

  Factors flatten() const;
  bool isDense() const;
  /// Whether this is all of the root, in its own order.
  bool coversRoot() const;
  bool variesAlong(int64_t axis) const;
  /// One stride per axis, if that suffices. An axis of size 1 gets 0.
  std::optional<Shape> strides() const;
};

/// Follows views back to the value that owns the storage. A view that strides
/// cannot express counts as its own root.
Layout layoutOf(mlir::Value value);

/// The value under all of a value's views.
mlir::Value sourceOf(mlir::Value value);

/// Whether a matrix has dense rows that start at multiples of 8 elements.
bool hasAlignedRows(const Layout &layout);

} // namespace memopt::graph

#endif
