#ifndef MEMOPT_KERNELS_FP8_CONTRACT_H
#define MEMOPT_KERNELS_FP8_CONTRACT_H

#include "kernels/dequantize/Contract.h"

#include <optional>

namespace memopt {

constexpr int kFirstFp8Architecture = 89;
/// A product in FP8 needs sizes that are multiples of this.
constexpr int64_t kFp8Run = 16;

struct RoundWeightForm {
  explicit RoundWeightForm(const Launch &launch);

  /// A GPU first finds this many maxima, each of a part, in its workspace.
  static constexpr int64_t kPeaks = 256;

  bool isTransposed;
  /// Of the stored matrix.
  int64_t rows;
  int64_t columns;
  /// Nothing for a matrix in bf16.
  std::optional<QuantizedLayout> layout;
};

} // namespace memopt

#endif
