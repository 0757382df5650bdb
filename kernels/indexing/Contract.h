#ifndef MEMOPT_KERNELS_INDEXING_CONTRACT_H
#define MEMOPT_KERNELS_INDEXING_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

constexpr std::string_view kGather = "gather";
constexpr std::string_view kScatterAdd = "scatter_add";
constexpr std::string_view kConcat = "concat";

/// The generated kernel has a branch for each.
constexpr size_t kMostConcatInputs = 32;

/// A gather or its gradient: a table of [outer, entries, inner] and rows of
/// [outer, indices, inner]. If it is batched, each of `outer` has indices of
/// its own.
struct IndexingForm {
  explicit IndexingForm(const Launch &launch);

  int64_t outer = 1;
  int64_t entries = 0;
  int64_t indices = 0;
  int64_t inner = 1;
  bool isBatched = false;
};

} // namespace memopt

#endif
