#ifndef MEMOPT_KERNELS_REDUCTION_CONTRACT_H
#define MEMOPT_KERNELS_REDUCTION_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

constexpr std::string_view kCumulativeSum = "cumsum";
constexpr std::string_view kSquaredNorm = "squared_norm";

/// A CUDA kernel takes 4 KiB of arguments.
constexpr size_t kMostNormInputs = 256;

} // namespace memopt

#endif
