#ifndef MEMOPT_KERNELS_FUSED_REGISTERS_H
#define MEMOPT_KERNELS_FUSED_REGISTERS_H

#include <cstdint>

namespace memopt {

/// A fused kernel reads a longer row again for each pass over it, and then
/// cannot also sum columns.
constexpr int64_t kMostColumnsInRegisters = 8192;

} // namespace memopt

#endif
