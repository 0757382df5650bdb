#ifndef MEMOPT_CODEGEN_FUSEDTILING_H
#define MEMOPT_CODEGEN_FUSEDTILING_H

#include "format/Kernels.h"

namespace memopt::codegen {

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
  bool unrollsRows = false;
  /// The grid is `bands` of `height` rows, by `tiles` across the columns.
  int64_t tiles = 1;
  int64_t bands = 0;
  int64_t height = 0;
};

} // namespace memopt::codegen

#endif
