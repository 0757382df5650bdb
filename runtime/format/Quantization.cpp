#include "format/Quantization.h"

#include "base/DType.h"
#include "base/Error.h"

#include <algorithm>
#include <bit>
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

std::array<float, 256> makeE4m3Book() {
  std::array<float, 256> book{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8;
    book[code] = std::ldexp(static_cast<float>(code % 8 + (exponent ? 8 : 0)),
                            std::max(exponent, 1) - 10);
    book[code + 128] = -book[code];
  }
  return book;
}

bool suits(const Grouping &grouping, const QuantizedLayout &layout) {
  const int64_t piece = grouping.pieceRows;
  if (piece < 0 || (piece > 0 && layout.rows % piece != 0))
    return false;
  if (layout.encoding == Encoding::Nf4)
    return grouping == Grouping{.pieceRows = piece} &&
           piece * layout.columns % kNf4Block == 0;
  if (!layout.isGrouped())
    return grouping == Grouping{} && (layout.encoding != Encoding::Mxfp4 ||
                                      layout.columns % kMxBlock == 0);
  if (grouping.rows <= 0 || layout.rows % grouping.rows != 0 ||
      grouping.columns <= 0 || grouping.columns > layout.columns ||
      (layout.encoding == Encoding::Uint4 && layout.columns % 2 != 0))
    return false;
  return piece == 0 ||
         (layout.hasZeros() && grouping.rows == 1 &&
          ceilDiv(layout.columns, grouping.columns) <= UINT16_MAX);
}

int nibbleAt(const uint8_t *codes, int64_t at, bool isHighFirst) {
  return (at % 2 == 0) == isHighFirst ? codes[at / 2] / 16 : codes[at / 2] % 16;
}

void decodeGroups(const QuantizedLayout &layout, const std::byte *stored,
                  int64_t first, std::span<float> weights) {
  const auto *codes = reinterpret_cast<const uint8_t *>(stored);
  const std::array<float, 256> &e4m3 = getE4m3Book();
  const int64_t end = first + std::ssize(weights);
  for (int64_t at = first; at < end;) {
    const int64_t row = at / layout.columns;
    const int64_t column = at % layout.columns;
    int64_t group = column / layout.blockSize;
    int64_t stop = std::min(
        end, row * layout.columns +
                 std::min(layout.columns, (group + 1) * layout.blockSize));
    if (layout.hasOrder()) {
      uint16_t listed = 0;
      const int64_t entry = row / layout.pieceRows() * layout.columns + column;
      std::memcpy(&listed, stored + layout.order + 2 * entry, sizeof(listed));
      // The table is data, which a program could have overwritten.
      group = std::min<int64_t>(listed, layout.groupsPerRow - 1);
      stop = at + 1;
    }
    const int64_t block =
        row / layout.grouping.rows * layout.groupsPerRow + group;
    const float scale = scaleOf(layout, stored, block);
    const int zero = layout.hasZeros() ? codes[layout.zeros + block] : 0;
    if (layout.encoding == Encoding::Fp8)
      for (; at < stop; ++at)
        weights[at - first] = e4m3[codes[at]] * scale;
    else if (layout.encoding == Encoding::Uint8)
      for (; at < stop; ++at)
        weights[at - first] = static_cast<float>(codes[at] - zero) * scale;
    else
      for (; at < stop; ++at)
        weights[at - first] =
            static_cast<float>(nibbleAt(codes, at, false) - zero) * scale;
  }
  roundTo(layout.grouping.scaleType, weights);
}

} // namespace

const std::array<float, 256> &getScaleBook() {
  static const std::array<float, 256> book = makeScaleBook();
  return book;
}

const std::array<float, 256> &getE4m3Book() {
  static const std::array<float, 256> book = makeE4m3Book();
  return book;
}

float decodeE8m0(uint8_t exponent) {
  return std::bit_cast<float>(exponent ? uint32_t{exponent} << 23U : 1U << 22U);
}

void roundTo(DType type, std::span<float> values) {
  if (type == DType::BF16) {
    for (float &value : values) {
      const auto bits = std::bit_cast<uint32_t>(value);
      const uint32_t nearest = bits + 0x7FFFU + ((bits >> 16U) & 1U);
      value = std::isnan(value) ? value
                                : std::bit_cast<float>(nearest & 0xFFFF0000U);
    }
  } else if (type == DType::F16) {
    // A sum with 2^13 times the value's power of two loses the bits that f16
    // lacks. That vectorizes, where a conversion is a call.
    for (float &value : values) {
      const float size = std::abs(value);
      const uint32_t power = std::bit_cast<uint32_t>(size) & 0x7F800000U;
      const float large = std::max(std::bit_cast<float>(power) * 0x1p13F, 0.5F);
      value =
          std::copysign(size >= 65520 ? INFINITY : size + large - large, value);
    }
  }
}

Grouping Grouping::fromList(std::span<const int64_t> list) {
  if (list.empty())
    return {};
  if (list.size() != 4 || list[2] < 0 ||
      list[2] > static_cast<int64_t>(DType::F16))
    fail("a quantized weight has an unknown grouping");
  return {list[0], list[1], static_cast<DType>(list[2]), list[3]};
}

QuantizedLayout::QuantizedLayout(Encoding encoding, int64_t rows,
                                 int64_t columns, const Grouping &grouping)
    : encoding(encoding), grouping(grouping), rows(rows), columns(columns),
      count(checkedProduct(rows, columns)) {
  if (encoding == Encoding::Plain || encoding > Encoding::MAX || rows <= 0 ||
      columns <= 0 || count > INT64_MAX / 16 || !suits(grouping, *this))
    fail("a quantized weight has an unknown encoding or an impossible shape");
  const auto after = [](int64_t start, int64_t size) {
    return ceilDiv(start + size, 16) * 16;
  };
  const bool isMx = encoding == Encoding::Mxfp4;
  const bool isNested = encoding == Encoding::Nf4;
  if (grouping.pieceRows > 0)
    pieces = rows / grouping.pieceRows;
  if (isGrouped()) {
    blockSize = grouping.columns;
    groupsPerRow = ceilDiv(columns, blockSize);
    blocks = rows / grouping.rows * groupsPerRow;
  } else {
    blockSize = isNf4() ? kNf4Block : isMx ? kMxBlock : columns;
    blocks = ceilDiv(count, blockSize);
  }
  if (isNested)
    groupsPerPiece = ceilDiv(blocks / pieces, kScaleGroup);
  codeBits = isNf4() || isMx || encoding == Encoding::Uint4 ? 4 : 8;
  codeBytes = ceilDiv(count * codeBits, 8);
  scaleBytes = isNested || isMx ? 1 : sizeOf(grouping.scaleType);
  scales = after(0, codeBytes);
  zeros = after(scales, blocks * scaleBytes);
  order = after(zeros, hasZeros() ? blocks : 0);
  groupScales = after(order, hasOrder() ? 2 * pieces * columns : 0);
  book = after(groupScales, 4 * pieces * groupsPerPiece);
  meanScale = book + (isNf4() ? int64_t{sizeof(kNf4Book)} : 0);
  bytes = meanScale + (isNested ? 4 * pieces : 0);
}

QuantizedLayout::QuantizedLayout(const Variable &variable)
    : QuantizedLayout(variable.encoding, variable.rows, variable.columns,
                      Grouping::fromList(variable.grouping)) {
  if (variable.experts < 0 ||
      (variable.experts > 0 && rows % variable.experts != 0))
    fail("the experts of a quantized weight do not divide its rows");
}

float scaleOf(const QuantizedLayout &layout, const std::byte *stored,
              int64_t block) {
  const std::byte *own = stored + layout.scales + block * layout.scaleBytes;
  if (layout.encoding == Encoding::Mxfp4)
    return decodeE8m0(static_cast<uint8_t>(*own));
  if (layout.encoding != Encoding::Nf4) {
    float scale = 0;
    convert(own, layout.grouping.scaleType, 1, &scale, DType::F32, 1);
    return scale;
  }
  const int64_t pieceBlocks = layout.blocks / layout.pieces;
  const int64_t piece = block / pieceBlocks;
  const int64_t group =
      piece * layout.groupsPerPiece + block % pieceBlocks / kScaleGroup;
  // Two statements, so that no compiler fuses what bitsandbytes rounds twice.
  const float deviation = getScaleBook()[static_cast<size_t>(*own)] *
                          floatAt(stored + layout.groupScales, group);
  return deviation + floatAt(stored + layout.meanScale, piece);
}

void dequantize(const QuantizedLayout &layout, const std::byte *stored,
                int64_t first, std::span<float> weights) {
  if (layout.isGrouped())
    return decodeGroups(layout, stored, first, weights);
  const bool isNf4 = layout.isNf4();
  std::array<float, 16> book = kE2m1Book;
  if (isNf4)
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
        weights[at - first] = book[nibbleAt(codes, at, isNf4)] * scale;
  }
}

std::vector<int64_t> modelShapeOf(const Variable &variable) {
  if (variable.encoding == Encoding::Plain)
    return variable.shape;
  std::vector<int64_t> shape = {
      variable.rows / std::max<int64_t>(variable.experts, 1), variable.columns};
  if (variable.transposed)
    std::ranges::reverse(shape);
  if (variable.experts > 0)
    shape.insert(shape.begin(), variable.experts);
  return shape;
}

} // namespace memopt
