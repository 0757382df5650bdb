#ifndef MEMOPT_FORMAT_QUANTIZATION_H
#define MEMOPT_FORMAT_QUANTIZATION_H

// How a quantized weight is stored. The codes and scales are those of the
// libraries that own the encodings, so their checkpoints load without being
// quantized again. docs/formats.md gives each encoding's formula.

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

/// MXFP4 has one exponent for this many weights of a row.
constexpr int64_t kMxBlock = 32;
constexpr std::array<float, 16> kE2m1Book = {
    0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
    -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};
/// The values of e4m3, in which a weight never has the codes of NaN.
const std::array<float, 256> &getE4m3Book();
/// Two to the power of `exponent` - 127.
float decodeE8m0(uint8_t exponent);

/// To the nearest values of f32, bf16 or f16.
void roundTo(DType type, std::span<float> values);

/// Which weights share a scale, where the encoding leaves that open.
struct Grouping {
  /// A list has the fields in their order, or is empty for the defaults.
  static Grouping fromList(std::span<const int64_t> list);
  bool operator==(const Grouping &) const = default;

  /// Of a group of Fp8, Uint4 or Uint8. A row's last group may be narrower.
  int64_t rows = 0;
  int64_t columns = 0;
  /// Their scales have this type, and a decoded weight is rounded to it.
  DType scaleType = DType::F32;
  /// If not 0, each run of this many rows was quantized by itself. In Nf4 it
  /// has its own mean scale and groups of scales. In Uint4 and Uint8 it has a
  /// table that gives each column's group.
  int64_t pieceRows = 0;
};

/// Where the parts of a quantized matrix lie in its one run of bytes. The codes
/// come first, in row-major order. Of two in a byte, NF4 has the first in the
/// high half, and the others in the low half.
struct QuantizedLayout {
  QuantizedLayout(Encoding encoding, int64_t rows, int64_t columns,
                  const Grouping &grouping = {});
  explicit QuantizedLayout(const Variable &variable);

  bool isNf4() const {
    return encoding == Encoding::Nf4 || encoding == Encoding::Nf4WideScales;
  }
  /// Whether its scales follow `grouping`, and not row-major blocks.
  bool isGrouped() const { return encoding >= Encoding::Fp8; }
  bool hasZeros() const { return encoding >= Encoding::Uint4; }
  bool hasOrder() const { return hasZeros() && grouping.pieceRows > 0; }
  int64_t pieceRows() const { return rows / pieces; }

  Encoding encoding;
  Grouping grouping;
  int64_t rows;
  int64_t columns;
  int64_t count;
  int64_t codeBits;
  int64_t pieces = 1;
  /// Neighbouring weights per scale, scales, and the bytes of each.
  int64_t blockSize;
  int64_t blocks;
  int64_t scaleBytes;
  /// Of a grouped encoding.
  int64_t groupsPerRow = 0;
  /// With double quantization, the groups of scales in each piece.
  int64_t groupsPerPiece = 0;
  int64_t codeBytes;
  /// Byte offsets. Only NF4 has a book, which the pieces' mean scales follow.
  /// A zero takes a byte, and a column's group in `order` takes two.
  int64_t scales;
  int64_t zeros;
  int64_t order;
  int64_t groupScales;
  int64_t book;
  int64_t meanScale;
  int64_t bytes;
};

/// The scale of a block or group.
float scaleOf(const QuantizedLayout &layout, const std::byte *stored,
              int64_t block);

/// Decodes the weights from row-major position `first` on.
void dequantize(const QuantizedLayout &layout, const std::byte *stored,
                int64_t first, std::span<float> weights);

/// A variable's shape in the model, which quantization does not change.
std::vector<int64_t> modelShapeOf(const Variable &variable);

} // namespace memopt

#endif
