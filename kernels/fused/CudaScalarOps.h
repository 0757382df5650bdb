#ifndef MEMOPT_KERNELS_FUSED_CUDASCALAROPS_H
#define MEMOPT_KERNELS_FUSED_CUDASCALAROPS_H

#include "kernels/fused/Contract.h"

namespace memopt::codegen {

/// Whether a fused kernel's floats are all so coarse that an error of 1e-4
/// hardly shows, and it has no op that would magnify one.
bool allowsQuickMath(const Launch &launch, const FusedForm &form);

/// The CUDA for a scalar op, in which `$a`, `$b` and `$c` are its operands.
std::string_view findExpression(const std::string &op, bool isQuick);

} // namespace memopt::codegen

#endif
