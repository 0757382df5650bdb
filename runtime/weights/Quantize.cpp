#include "weights/Quantize.h"

#include "base/Error.h"
#include "weights/Pieces.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace memopt {
namespace {

constexpr int64_t kWeightsPerTask = int64_t{1} << 17;

/// Not finite if any value is not.
float largestMagnitude(std::span<const float> values) {
  // As integers, so that the loop vectorizes and NaN is the largest.
  uint32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(value)));
  return std::bit_cast<float>(largest);
}

/// Loading a large model spends most of its time here.
[[gnu::target_clones("avx512f", "avx2", "default")]]
std::array<int32_t, kNf4Block>
countBelow(std::span<const float> midpoints,
           const std::array<float, kNf4Block> &values) {
  std::array<int32_t, kNf4Block> below{};
  for (const float midpoint : midpoints)
    for (size_t i = 0; i < kNf4Block; ++i)
      below[i] += values[i] > midpoint ? 1 : 0;
  return below;
}

/// Finds the nearest entry of a rising code book.
template <size_t Size>
class Rounder {
public:
  explicit Rounder(const std::array<float, Size> &book) {
    for (size_t index = 0; index + 1 < Size; ++index)
      midpoints[index] = (book[index] + book[index + 1]) / 2;
  }

  /// The codes of the values divided by `scale`; those of 0 if it is too small.
  void encode(std::span<const float> values, float scale,
              uint8_t *codes) const {
    const float inverse = std::isfinite(1 / scale) ? 1 / scale : 0;
    for (size_t first = 0; first < values.size(); first += kNf4Block) {
      const size_t count = std::min<size_t>(kNf4Block, values.size() - first);
      std::array<float, kNf4Block> scaled{};
      for (size_t i = 0; i < count; ++i)
        scaled[i] = values[first + i] * inverse;
      std::copy_n(countBelow(midpoints, scaled).begin(), count, codes + first);
    }
  }

private:
  std::array<float, Size - 1> midpoints{};
};

void encodeNf4(std::span<const float> block, float scale, uint8_t *packed) {
  static const Rounder rounder(kNf4Book);
  constexpr uint8_t kCodeOfZero = 7;
  std::array<uint8_t, kNf4Block> codes{};
  codes.fill(kCodeOfZero);
  rounder.encode(block, scale, codes.data());
  for (size_t index = 0; 2 * index < block.size(); ++index)
    packed[index] =
        static_cast<uint8_t>(codes[2 * index] * 16 + codes[2 * index + 1]);
}

void encodeInt8(std::span<const float> row, float scale, uint8_t *codes) {
  // By the reciprocal, which decides ties as bitsandbytes does.
  const float inverse = 1 / scale * 127;
  const float gain = std::isfinite(inverse) ? inverse : 0;
  // This sum keeps only the nearest integer, in its low bits, and vectorizes.
  constexpr float kWhole = 0x1.8p23F;
  for (const float weight : row) {
    const float scaled = weight * gain;
    *codes++ = static_cast<uint8_t>(std::bit_cast<uint32_t>(scaled + kWhole));
  }
}

/// Double quantization: each scale's distance from its piece's mean, in 8 bits.
void encodeScales(std::span<float> scales, int64_t piece, Quantized &result,
                  cpu::ThreadPool &threads) {
  static const Rounder rounder(getScaleBook());
  const QuantizedLayout &layout = result.layout;
  std::byte *stored = result.bytes.data();
  const auto mean =
      static_cast<float>(std::accumulate(scales.begin(), scales.end(), 0.0) /
                         static_cast<double>(scales.size()));
  std::memcpy(stored + layout.meanScale + 4 * piece, &mean, sizeof(mean));
  std::byte *codes = stored + layout.scales + piece * std::ssize(scales);
  std::byte *groups =
      stored + layout.groupScales + 4 * piece * layout.groupsPerPiece;
  threads.forEach(layout.groupsPerPiece, [&](int64_t index) {
    const int64_t first = index * kScaleGroup;
    const auto group = scales.subspan(
        first, std::min(kScaleGroup, std::ssize(scales) - first));
    for (float &scale : group)
      scale -= mean;
    const float largest = largestMagnitude(group);
    std::memcpy(groups + 4 * index, &largest, sizeof(largest));
    rounder.encode(group, largest, reinterpret_cast<uint8_t *>(codes + first));
  });
}

/// The nearest of 2 to the `Mantissa` steps between powers of two, as a code
/// without its sign. `Lowest` is the exponent of the least normal value.
template <int Mantissa, int Lowest>
uint32_t roundToSmallFloat(float magnitude, uint32_t largest) {
  constexpr uint32_t kDropped = 23 - Mantissa;
  constexpr float kLeastNormal = 1.0F / (1U << -Lowest);
  // Adding the least normal value puts a subnormal one's steps in the mantissa.
  const bool isSmall = magnitude < kLeastNormal;
  const auto bits =
      std::bit_cast<uint32_t>(isSmall ? magnitude + kLeastNormal : magnitude);
  const uint32_t first = uint32_t{127 + Lowest - 1} + (isSmall ? 1 : 0);
  return std::min(((bits + (1U << (kDropped - 1))) >> kDropped) -
                      (first << uint32_t{Mantissa}),
                  largest);
}

/// Returns the block's exponent, as the OCP's specification chooses it.
uint8_t encodeMxfp4(std::span<const float> block, float largest,
                    uint8_t *packed) {
  const auto exponent = static_cast<uint8_t>(
      std::max(std::bit_cast<uint32_t>(largest) >> 23U, 3U) - 2);
  const float inverse = 1 / decodeE8m0(exponent);
  std::array<uint32_t, kMxBlock> codes{};
  for (size_t i = 0; i < kMxBlock; ++i)
    codes[i] = roundToSmallFloat<1, 0>(std::abs(block[i]) * inverse, 7) +
               (block[i] < 0 ? 8 : 0);
  for (size_t i = 0; i < kMxBlock / 2; ++i)
    packed[i] = static_cast<uint8_t>(codes[2 * i] + 16 * codes[2 * i + 1]);
  return exponent;
}

float requireFinite(float largest, const Variable &variable) {
  if (!std::isfinite(largest))
    fail("cannot quantize '", variable.name, "': it holds a value that is ",
         variable.encoding == Encoding::Int8 ? "not finite in fp16"
                                             : "not finite");
  return largest;
}

void encodeBlocks(const Variable &variable, const Values &matrix,
                  Quantized &result, cpu::ThreadPool &threads) {
  const QuantizedLayout &layout = result.layout;
  auto *codes = reinterpret_cast<uint8_t *>(result.bytes.data());
  const bool isInt8 = layout.encoding == Encoding::Int8;
  const bool isMx = layout.encoding == Encoding::Mxfp4;
  std::vector<float> scales(isMx ? 0 : layout.blocks);
  const int64_t span =
      ceilDiv(kWeightsPerTask, layout.blockSize) * layout.blockSize;
  threads.forEach(ceilDiv(layout.count, span), [&](int64_t task) {
    std::vector<float> weights(std::min(span, layout.count - task * span));
    matrix.read(task * span, std::ssize(weights), weights.data(), DType::F32);
    // bitsandbytes takes int8 codes from weights in fp16.
    if (isInt8)
      roundTo(DType::F16, weights);
    for (int64_t at = 0; at < std::ssize(weights); at += layout.blockSize) {
      const auto block = std::span(weights).subspan(
          at, std::min(layout.blockSize, std::ssize(weights) - at));
      const int64_t first = task * span + at;
      const int64_t index = first / layout.blockSize;
      const float scale = requireFinite(largestMagnitude(block), variable);
      if (isMx)
        codes[layout.scales + index] =
            encodeMxfp4(block, scale, codes + first / 2);
      else if (isInt8)
        encodeInt8(block, scales[index] = scale, codes + first);
      else
        encodeNf4(block, scales[index] = scale, codes + first / 2);
    }
  });
  if (layout.isNf4())
    std::memcpy(codes + layout.book, kNf4Book.data(), sizeof(kNf4Book));
  const int64_t each = layout.blocks / layout.pieces;
  if (layout.encoding == Encoding::Nf4)
    for (int64_t piece = 0; piece < layout.pieces; ++piece)
      encodeScales(std::span(scales).subspan(piece * each, each), piece, result,
                   threads);
  else if (!isMx)
    std::memcpy(codes + layout.scales, scales.data(), 4 * scales.size());
}

/// Encodes the rows of the `band`th row of groups, symmetrically about zero.
void encodeBand(const Variable &variable, std::span<const float> weights,
                int64_t band, Quantized &result) {
  constexpr float kLargestE4m3 = 448;
  const QuantizedLayout &layout = result.layout;
  auto *stored = reinterpret_cast<uint8_t *>(result.bytes.data());
  const auto zero = static_cast<float>(layout.codeBits == 4 ? 8 : 128);
  std::vector<uint8_t> codes(weights.size());
  for (int64_t group = 0; group < layout.groupsPerRow; ++group) {
    const int64_t left = group * layout.blockSize;
    const int64_t width = std::min(layout.blockSize, layout.columns - left);
    float largest = 0;
    for (int64_t at = left; at < std::ssize(weights); at += layout.columns)
      largest = std::max(
          largest, requireFinite(largestMagnitude(weights.subspan(at, width)),
                                 variable));
    const int64_t block = band * layout.groupsPerRow + group;
    const float exact = largest / (layout.hasZeros() ? zero - 1 : kLargestE4m3);
    convert(&exact, DType::F32, 1,
            stored + layout.scales + block * layout.scaleBytes,
            layout.grouping.scaleType, 1);
    const float scale =
        requireFinite(scaleOf(layout, result.bytes.data(), block), variable);
    const float inverse = std::isfinite(1 / scale) ? 1 / scale : 0;
    for (int64_t at = left; at < std::ssize(weights); at += layout.columns) {
      const float *from = &weights[at];
      uint8_t *to = &codes[at];
      if (layout.hasZeros())
        for (int64_t i = 0; i < width; ++i)
          to[i] = static_cast<uint8_t>(
              std::clamp(from[i] * inverse + zero + 0.5F, 0.0F, 2 * zero - 1));
      else
        for (int64_t i = 0; i < width; ++i)
          to[i] = roundToSmallFloat<3, -6>(std::abs(from[i]) * inverse, 126) +
                  (from[i] < 0 ? 128 : 0);
    }
    if (layout.hasZeros())
      stored[layout.zeros + block] = static_cast<uint8_t>(zero);
  }
  uint8_t *packed = stored + band * std::ssize(codes) * layout.codeBits / 8;
  if (layout.codeBits == 8)
    std::ranges::copy(codes, packed);
  else
    for (size_t i = 0; i < codes.size() / 2; ++i)
      packed[i] = static_cast<uint8_t>(codes[2 * i] + 16 * codes[2 * i + 1]);
}

void encodeGroups(const Variable &variable, const Values &matrix,
                  Quantized &result, cpu::ThreadPool &threads) {
  const QuantizedLayout &layout = result.layout;
  const int64_t size = layout.grouping.rows * layout.columns;
  const int64_t span = ceilDiv(kWeightsPerTask, size) * size;
  threads.forEach(ceilDiv(layout.count, span), [&](int64_t task) {
    std::vector<float> weights(std::min(span, layout.count - task * span));
    matrix.read(task * span, std::ssize(weights), weights.data(), DType::F32);
    for (int64_t at = 0; at < std::ssize(weights); at += size)
      encodeBand(variable, std::span(weights).subspan(at, size),
                 (task * span + at) / size, result);
  });
  if (layout.hasOrder())
    writePlainOrder(result);
}

} // namespace

Quantized quantize(const Variable &variable, const Values &values,
                   cpu::ThreadPool &threads) {
  const QuantizedLayout layout(variable);
  if (canKeepCodes(layout, values))
    return joinCodes(layout, values);
  const Values matrix = variable.transposed
                            ? transposeValues(values, variable.columns,
                                              modelShapeOf(variable).back())
                            : values;
  Quantized result{layout, std::vector<std::byte>(layout.bytes)};
  if (layout.isGrouped())
    encodeGroups(variable, matrix, result, threads);
  else
    encodeBlocks(variable, matrix, result, threads);
  return result;
}

} // namespace memopt
