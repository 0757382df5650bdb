#ifndef MEMOPT_CORE_QUANTIZE_H
#define MEMOPT_CORE_QUANTIZE_H

#include "core/Values.h"
#include "cpu/ThreadPool.h"

namespace memopt {

/// Encodes the values of a quantized variable, on the host, as bitsandbytes
/// would. Values that already have its encoding are kept as they are.
Quantized quantize(const Variable &variable, const Values &values,
                   cpu::ThreadPool &threads);

} // namespace memopt

#endif
