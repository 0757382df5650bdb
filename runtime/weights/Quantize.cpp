#include "weights/Quantize.h"

#include "base/Error.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace memopt {
namespace {

constexpr int64_t kWeightsPerTask = int64_t{1} << 16;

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
  for (const float weight : row)
    *codes++ = static_cast<uint8_t>(std::lrint(weight * gain));
}

/// bitsandbytes takes int8 codes from weights in fp16.
void roundToHalf(std::span<float> weights) {
  std::vector<uint16_t> halves(weights.size());
  convert(weights.data(), DType::F32, 1, halves.data(), DType::F16,
          std::ssize(weights));
  convert(halves.data(), DType::F16, 1, weights.data(), DType::F32,
          std::ssize(weights));
}

/// Double quantization: each scale's distance from the mean, in 8 bits.
void encodeScales(std::vector<float> scales, Quantized &result,
                  cpu::ThreadPool &threads) {
  static const Rounder rounder(getScaleBook());
  const QuantizedLayout &layout = result.layout;
  std::byte *stored = result.bytes.data();
  const auto mean =
      static_cast<float>(std::accumulate(scales.begin(), scales.end(), 0.0) /
                         static_cast<double>(scales.size()));
  std::memcpy(stored + layout.meanScale, &mean, sizeof(mean));
  for (float &scale : scales)
    scale -= mean;
  threads.forEach(ceilDiv(layout.blocks, kScaleGroup), [&](int64_t index) {
    const int64_t first = index * kScaleGroup;
    const auto group = std::span(scales).subspan(
        first, std::min(kScaleGroup, layout.blocks - first));
    const float largest = largestMagnitude(group);
    std::memcpy(stored + layout.groupScales + 4 * index, &largest,
                sizeof(largest));
    rounder.encode(group, largest,
                   reinterpret_cast<uint8_t *>(stored + layout.scales + first));
  });
}

} // namespace

Quantized quantize(const Variable &variable, const Values &values,
                   cpu::ThreadPool &threads) {
  if (values.quantized &&
      values.quantized->layout.encoding == variable.encoding)
    return *values.quantized;
  const Values matrix =
      variable.transposed
          ? transposeValues(values, variable.columns, variable.rows)
          : values;
  const QuantizedLayout layout(variable);
  const bool isInt8 = layout.encoding == Encoding::Int8;
  Quantized result{layout, std::vector<std::byte>(layout.bytes)};
  auto *codes = reinterpret_cast<uint8_t *>(result.bytes.data());
  std::vector<float> scales(layout.blocks);
  const int64_t span =
      ceilDiv(kWeightsPerTask, layout.blockSize) * layout.blockSize;
  threads.forEach(ceilDiv(layout.count, span), [&](int64_t task) {
    std::vector<float> weights(std::min(span, layout.count - task * span));
    matrix.read(task * span, std::ssize(weights), weights.data(), DType::F32);
    if (isInt8)
      roundToHalf(weights);
    for (int64_t at = 0; at < std::ssize(weights); at += layout.blockSize) {
      const auto block = std::span(weights).subspan(
          at, std::min(layout.blockSize, std::ssize(weights) - at));
      const int64_t first = task * span + at;
      const float scale = largestMagnitude(block);
      if (!std::isfinite(scale))
        fail("cannot quantize '", variable.name, "': it holds a value that is ",
             isInt8 ? "not finite in fp16" : "not finite");
      scales[first / layout.blockSize] = scale;
      if (isInt8)
        encodeInt8(block, scale, codes + first);
      else
        encodeNf4(block, scale, codes + first / 2);
    }
  });
  if (!isInt8)
    std::memcpy(codes + layout.book, kNf4Book.data(), sizeof(kNf4Book));
  if (layout.encoding == Encoding::Nf4)
    encodeScales(std::move(scales), result, threads);
  else
    std::memcpy(codes + layout.scales, scales.data(), 4 * scales.size());
  return result;
}

} // namespace memopt
