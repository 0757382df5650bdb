#ifndef MEMOPT_KERNELS_FUSED_CPUSCALAROPS_H
#define MEMOPT_KERNELS_FUSED_CPUSCALAROPS_H

#include "format/Program.h"

#include <array>

namespace memopt::cpu {

/// Operands and results are arrays of float, or of int64_t for integers and
/// booleans.
using Operands = std::array<const void *, 3>;

/// Applies one scalar op to `count` elements. A row reduction writes one.
using VectorLoop = void (*)(const format::ScalarOpT &op,
                            const Operands &operands, void *result,
                            int64_t count);

/// Fails if there is no such op with that many operands.
VectorLoop findVectorLoop(const format::ScalarOpT &op);

} // namespace memopt::cpu

#endif
