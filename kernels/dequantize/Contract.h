#ifndef MEMOPT_KERNELS_DEQUANTIZE_CONTRACT_H
#define MEMOPT_KERNELS_DEQUANTIZE_CONTRACT_H

#include "format/Quantization.h"
#include "kernels/Contract.h"

namespace memopt {

/// From the attributes `encoding` and `grouping`. Fails unless `stored` is the
/// bytes of such a matrix.
QuantizedLayout readLayout(const Launch &launch, const View &stored,
                           int64_t rows, int64_t columns);

struct DequantizeForm : QuantizedLayout {
  explicit DequantizeForm(const Launch &launch);
};

} // namespace memopt

#endif
