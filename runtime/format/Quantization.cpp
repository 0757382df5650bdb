#include "format/Quantization.h"

#include "base/Error.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace memopt {
namespace {

/// A point of torch.linspace(0.1, 1, steps + 1), rounded as PyTorch rounds it.
float boundaryAt(int index, int steps) {
  const float step = (1.0F - 0.1F) / static_cast<float>(steps);
  return index < (steps + 1) / 2
             ? std::fma(step, static_cast<float>(index), 0.1F)
             : std::fma(-step, static_cast<float>(steps - index), 1.0F);
}

/// Seven decades, each with twice the values of the one below (Dettmers, 2016).
std::array<float, 256> makeScaleBook() {
  std::array<float, 256> book = {0, 1};
  size_t next = 2;
  for (int decade = 0, steps = 1; decade < 7; ++decade, steps *= 2) {
    const auto unit = static_cast<float>(std::pow(10.0, decade - 6));
    for (int index = 0; index < steps; ++index) {
      const float middle =
          (boundaryAt(index, steps) + boundaryAt(index + 1, steps)) / 2;
      book[next++] = unit * middle;
      book[next++] = -unit * middle;
    }
  }
  std::ranges::sort(book);
  return book;
}

float floatAt(const std::byte *array, int64_t index) {
  float value = 0;
  std::memcpy(&value, array + index * int64_t{sizeof(float)}, sizeof(float));
  return value;
}

float scaleOf(const QuantizedLayout &layout, const std::byte *stored,
              int64_t block) {
  if (layout.encoding != Encoding::Nf4)
    return floatAt(stored + layout.scales, block);
  // Two statements, so that no compiler fuses what bitsandbytes rounds twice.
  const float deviation =
      getScaleBook()[static_cast<size_t>(stored[layout.scales + block])] *
      floatAt(stored + layout.groupScales, block / kScaleGroup);
  return deviation + floatAt(stored + layout.meanScale, 0);
}

} // namespace

const std::array<float, 256> &getScaleBook() {
  static const std::array<float, 256> book = makeScaleBook();
  return book;
}

QuantizedLayout::QuantizedLayout(Encoding encoding, int64_t rows,
                                 int64_t columns)
    : encoding(encoding), count(checkedProduct(rows, columns)) {
  if (encoding == Encoding::Plain || encoding > Encoding::MAX || rows <= 0 ||
      columns <= 0 || count > INT64_MAX / 16)
    fail("a quantized weight has an unknown encoding or an impossible shape");
  const auto after = [](int64_t start, int64_t size) {
    return ceilDiv(start + size, 16) * 16;
  };
  const bool isInt8 = encoding == Encoding::Int8;
  const bool hasGroups = encoding == Encoding::Nf4;
  blockSize = isInt8 ? columns : kNf4Block;
  blocks = ceilDiv(count, blockSize);
  codeBytes = isInt8 ? count : ceilDiv(count, 2);
  scales = after(0, codeBytes);
  groupScales = after(scales, hasGroups ? blocks : 4 * blocks);
  book = after(groupScales, hasGroups ? 4 * ceilDiv(blocks, kScaleGroup) : 0);
  meanScale = book + (isInt8 ? 0 : int64_t{sizeof(kNf4Book)});
  bytes = meanScale + (hasGroups ? 4 : 0);
}

QuantizedLayout::QuantizedLayout(const Variable &variable)
    : QuantizedLayout(variable.encoding, variable.rows, variable.columns) {}

void dequantize(const QuantizedLayout &layout, const std::byte *stored,
                int64_t first, std::span<float> weights) {
  std::array<float, 16> book{};
  if (layout.encoding != Encoding::Int8)
    std::memcpy(book.data(), stored + layout.book, sizeof(book));
  const auto *codes = reinterpret_cast<const uint8_t *>(stored);
  const int64_t end = first + std::ssize(weights);
  for (int64_t at = first; at < end;) {
    const int64_t block = at / layout.blockSize;
    const int64_t stop = std::min(end, (block + 1) * layout.blockSize);
    const float scale = scaleOf(layout, stored, block);
    if (layout.encoding == Encoding::Int8)
      for (; at < stop; ++at)
        weights[at - first] =
            static_cast<float>(static_cast<int8_t>(codes[at])) * scale *
            kInt8Step;
    else
      for (; at < stop; ++at)
        weights[at - first] =
            book[at % 2 == 0 ? codes[at / 2] / 16 : codes[at / 2] % 16] * scale;
  }
}

std::vector<int64_t> modelShapeOf(const Variable &variable) {
  if (variable.encoding == Encoding::Plain)
    return variable.shape;
  if (variable.transposed)
    return {variable.columns, variable.rows};
  return {variable.rows, variable.columns};
}

} // namespace memopt
