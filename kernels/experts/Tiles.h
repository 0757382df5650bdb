#ifndef MEMOPT_KERNELS_EXPERTS_TILES_H
#define MEMOPT_KERNELS_EXPERTS_TILES_H

#include "kernels/experts/Contract.h"

#include <algorithm>
#include <bit>

namespace memopt {

/// Whether tensor cores can take the sizes, in packs of 16 bytes.
inline bool suitsTensorCores(const ExpertsForm &form) {
  return sizeOf(form.dtype) == 2 && form.depth % 8 == 0 &&
         form.columns % 8 == 0 && form.thinDepth % 8 == 0;
}

/// The part of a result that one block of threads computes on a GPU.
struct ExpertTiles {
  static constexpr int64_t kThreads = 256;
  static constexpr int64_t kLargest = 128;
  /// How much deeper each stage of shared memory goes.
  static constexpr int64_t kStep = 64;
  static constexpr int64_t kPlainSide = 64;

  explicit ExpertTiles(const ExpertsForm &form) {
    if (form.mmaDepth == 0)
      return;
    const auto fit = [](int64_t size) {
      return static_cast<int64_t>(std::bit_ceil(
          static_cast<uint64_t>(std::clamp<int64_t>(size, 16, kLargest))));
    };
    // One side is the largest, so that each of the eight warps has a part.
    const bool hasFewRows = form.isOuter && form.depth < form.columns;
    rows = hasFewRows ? fit(form.depth) : kLargest;
    columns = hasFewRows ? kLargest : fit(form.columns);
    // A decoder keeps a table there too.
    constexpr int64_t kSpare = 2048;
    stages = 3;
    if (measureShared() + kSpare > form.sharedBytes)
      stages = 2;
    if (measureShared() + kSpare > form.sharedBytes) {
      rows = kLargest;
      columns = kLargest / 2;
    }
    usesWarpGroups =
        form.hasWarpGroups && rows == kLargest && columns == kLargest;
  }

  int64_t measureShared() const {
    return 2 * stages * kStep *
           (std::max(rows, kStep) + std::max(columns, kStep));
  }

  /// Each expert's pairs end in a tile of their own, as do those of no expert.
  int64_t countRowTiles(const ExpertsForm &form) const {
    return form.countPairs() / rows + form.experts + 1;
  }

  /// The pairs in the order of their experts, and then three i32 for each tile
  /// of rows; `expert_outer` has one such tile for each expert.
  int64_t measureWorkspace(const ExpertsForm &form) const {
    return 4 * (form.countPairs() + 3 * countRowTiles(form));
  }

  int64_t rows = kPlainSide;
  int64_t columns = kPlainSide;
  int64_t stages = 0;
  bool usesWarpGroups = false;
};

} // namespace memopt

#endif
