#include "executor/Values.h"

#include "base/Error.h"
#include "base/Random.h"

#include <algorithm>

namespace memopt {

/// Values whose runs `make(first, floats)` computes.
template <typename Maker>
static Values computeValues(Maker make) {
  return {[make = std::move(make)](int64_t first, int64_t count, void *to,
                                   DType type) {
    std::vector<float> floats(count);
    make(first, std::span(floats));
    convert(floats.data(), DType::F32, 1, to, type, count);
  }};
}

Values viewValues(std::span<const std::byte> data, DType dtype,
                  std::shared_ptr<const void> owner) {
  return {[data, dtype, owner = std::move(owner)](int64_t first, int64_t count,
                                                  void *to, DType type) {
    convert(data.data() + first * sizeOf(dtype), dtype, 1, to, type, count);
  }};
}

Values holdValues(std::vector<float> floats) {
  const auto held = std::make_shared<std::vector<float>>(std::move(floats));
  return viewValues(std::as_bytes(std::span(*held)), DType::F32, held);
}

Values constantValues(double value) {
  return {[value](int64_t, int64_t count, void *to, DType type) {
    convert(&value, DType::F64, 0, to, type, count);
  }};
}

Values randomValues(uint64_t key, float bound) {
  return computeValues([key, bound](int64_t first, std::span<float> floats) {
    RandomDraws draw;
    for (float &value : floats) {
      const auto bits =
          static_cast<float>(draw(static_cast<int64_t>(key), first++));
      value = ((bits + 0.5F) / kRandomRange - 0.5F) * 2 * bound;
    }
  });
}

Values decodeValues(Quantized quantized, int64_t rows, bool transposed) {
  const auto held = std::make_shared<const Quantized>(std::move(quantized));
  Values values = computeValues([held](int64_t first, std::span<float> floats) {
    dequantize(held->layout, held->bytes.data(), first, floats);
  });
  if (transposed)
    values = transposeValues(values, rows, held->layout.count / rows);
  values.quantized = held;
  return values;
}

Values spreadValues(Values values, cpu::ThreadPool &threads) {
  static constexpr int64_t kTaskElements = int64_t{1} << 14;
  return {[values = std::move(values), &threads](int64_t first, int64_t count,
                                                 void *to, DType type) {
    threads.forEach(ceilDiv(count, kTaskElements), [&](int64_t task) {
      const int64_t from = task * kTaskElements;
      values.read(first + from, std::min(kTaskElements, count - from),
                  static_cast<std::byte *>(to) + from * sizeOf(type), type);
    });
  }};
}

std::vector<float> readFloats(const Values &values, int64_t count) {
  std::vector<float> floats(count);
  values.read(0, count, floats.data(), DType::F32);
  return floats;
}

Values transposeValues(const Values &values, int64_t rows, int64_t columns) {
  const std::vector<float> matrix = readFloats(values, rows * columns);
  std::vector<float> turned(matrix.size());
  for (int64_t column = 0; column < columns; ++column)
    convert(&matrix[column], DType::F32, columns, &turned[column * rows],
            DType::F32, rows);
  return holdValues(std::move(turned));
}

void forEachPiece(
    const Values &values, int64_t count, DType type,
    const std::function<void(int64_t, std::span<const std::byte>)> &consume) {
  constexpr int64_t kPieceElements = int64_t{1} << 20;
  std::vector<std::byte> piece;
  for (int64_t first = 0; first < count; first += kPieceElements) {
    const int64_t length = std::min(kPieceElements, count - first);
    piece.resize(length * sizeOf(type));
    values.read(first, length, piece.data(), type);
    consume(first * sizeOf(type), piece);
  }
}

} // namespace memopt
