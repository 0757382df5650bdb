#ifndef MEMOPT_KERNELS_FUSED_CUDATILING_H
#define MEMOPT_KERNELS_FUSED_CUDATILING_H

#include "kernels/fused/Contract.h"

namespace memopt::codegen {

/// Whether a view has a stored element of its own for each row and column.
bool isReadWhole(const View &view, const FusedForm &form);

/// How a fused kernel's rows and columns are dealt to threads. A run of
/// `threads` works on one row, and a block holds `runs` of them. Each thread
/// holds `chunks` packs of `width` neighbouring elements.
struct Tiling {
  Tiling(const Launch &launch, const FusedForm &form);

  int64_t width;
  int64_t threads = 0;
  int64_t runs = 0;
  int64_t chunks = 1;
  /// The row does not fit a block's registers, so it is read again for each
  /// of its RowPasses.
  bool streams = false;
  /// A reduction starts at the end of its operand, which the kernel before it
  /// has left in the cache.
  bool goesBack = false;
  /// The dense inputs are the first to leave the cache again.
  bool readsOnce = false;
  bool unrollsRows = false;
  bool prefetches = false;
  /// The grid is `bands` by `tiles` across the columns. The bands take `runs`
  /// rows each in turn, so that together they read memory in order.
  int64_t tiles = 1;
  int64_t bands = 0;
};

} // namespace memopt::codegen

#endif
