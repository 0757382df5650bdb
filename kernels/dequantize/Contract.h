#ifndef MEMOPT_KERNELS_DEQUANTIZE_CONTRACT_H
#define MEMOPT_KERNELS_DEQUANTIZE_CONTRACT_H

#include "format/Quantization.h"
#include "kernels/Contract.h"

namespace memopt {

struct DequantizeForm : QuantizedLayout {
  explicit DequantizeForm(const Launch &launch);
};

} // namespace memopt

#endif
