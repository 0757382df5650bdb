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

  /// What the tensor cores' kernel takes, with the factors in its registers.
  static bool suitsFactors(int64_t rank, int64_t columns) {
    return rank % 4 == 0 && rank <= 64 && columns % 8 == 0;
  }

  /// Of the factors whose product is added; 0 without them.
  int64_t rank = 0;
  float scale = 0;
};

} // namespace memopt

#endif
