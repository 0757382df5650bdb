#ifndef MEMOPT_KERNELS_SORT_CONTRACT_H
#define MEMOPT_KERNELS_SORT_CONTRACT_H

#include "kernels/Contract.h"

#include <algorithm>
#include <cmath>

namespace memopt {

/// What the kernel gives for one row.
template <typename Key>
void sortPositions(const Key *keys, std::span<int64_t> order, bool descending) {
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t first, int64_t second) {
    const Key low = keys[descending ? second : first];
    const Key high = keys[descending ? first : second];
    return !std::isnan(low) && (low < high || std::isnan(high));
  });
}

} // namespace memopt

#endif
