#ifndef MEMOPT_FORMAT_QUANTIZATION_H
#define MEMOPT_FORMAT_QUANTIZATION_H

// How a quantized weight is stored. The code books and blocks are those of
// bitsandbytes, so its checkpoints load without being quantized again.

#include "format/Program.h"

#include <array>
#include <span>

namespace memopt {

using format::Encoding;

/// NF4 has one scale for this many weights, in row-major order.
constexpr int64_t kNf4Block = 64;
/// Double quantization has one f32 for this many scales.
constexpr int64_t kScaleGroup = 256;

/// The quantiles of a normal distribution (Dettmers et al., 2023).
constexpr std::array<float, 16> kNf4Book = {-1.0F,
                                            -0.6961928009986877F,
                                            -0.5250730514526367F,
                                            -0.39491748809814453F,
                                            -0.28444138169288635F,
                                            -0.18477343022823334F,
                                            -0.09105003625154495F,
                                            0.0F,
                                            0.07958029955625534F,
                                            0.16093020141124725F,
                                            0.24611230194568634F,
                                            0.33791524171829224F,
                                            0.44070982933044434F,
                                            0.5626170039176941F,
                                            0.7229568362236023F,
                                            1.0F};

/// The values of the 8-bit codes of scales, in rising order.
const std::array<float, 256> &getScaleBook();

constexpr float kInt8Step = 1.0F / 127;

/// Where the parts of a quantized matrix lie in its one run of bytes. The codes
/// come first.
struct QuantizedLayout {
  QuantizedLayout(Encoding encoding, int64_t rows, int64_t columns);
  explicit QuantizedLayout(const Variable &variable);

  Encoding encoding;
  int64_t count;
  /// Weights per scale, and scales.
  int64_t blockSize;
  int64_t blocks;
  int64_t codeBytes;
  /// Byte offsets. Only NF4 has a book, which the mean scale follows, and only
  /// double quantization has groups.
  int64_t scales;
  int64_t groupScales;
  int64_t book;
  int64_t meanScale;
  int64_t bytes;
};

/// Decodes the weights from row-major position `first` on.
void dequantize(const QuantizedLayout &layout, const std::byte *stored,
                int64_t first, std::span<float> weights);

/// A variable's shape in the model, which quantization does not change.
std::vector<int64_t> modelShapeOf(const Variable &variable);

} // namespace memopt

#endif
