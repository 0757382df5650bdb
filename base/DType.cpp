#include "base/DType.h"

#include "base/Error.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace memopt {
namespace {

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7FFFU + ((wide >> 16U) & 1U);
    bits = std::isnan(value) ? 0x7FFF : static_cast<uint16_t>(rounded >> 16U);
  }
  explicit operator float() const {
    return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16U);
  }
};

struct Boolean {
  uint8_t byte = 0;
};

template <typename T>
auto widen(T value) {
  if constexpr (std::is_same_v<T, Boolean>)
    return static_cast<int64_t>(value.byte != 0);
  else if constexpr (std::is_same_v<T, uint64_t> || std::is_same_v<T, double>)
    return value;
  else if constexpr (std::is_integral_v<T>)
    return static_cast<int64_t>(value);
  else
    return static_cast<float>(value);
}

template <typename T, typename Wide>
T narrow(Wide value) {
  if constexpr (std::is_same_v<T, Boolean>) {
    return {static_cast<uint8_t>(value != 0)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return BFloat16(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<T> && !std::is_integral_v<Wide>) {
    // Saturates as the GPU does; C++ leaves these cases undefined.
    constexpr Wide kLimit = 9.2233715e18F;
    const Wide finite = std::isnan(value) ? 0 : value;
    return static_cast<T>(
        static_cast<int64_t>(std::clamp(finite, -kLimit, kLimit)));
  } else {
    return static_cast<T>(value);
  }
}

template <typename Visitor>
void visit(DType type, const Visitor &visitor) {
  switch (type) {
  case DType::F32:
    return visitor(float{});
  case DType::BF16:
    return visitor(BFloat16{});
  case DType::F16:
    return visitor(_Float16{});
  case DType::F64:
    return visitor(double{});
  case DType::I64:
    return visitor(int64_t{});
  case DType::I32:
    return visitor(int32_t{});
  case DType::I16:
    return visitor(int16_t{});
  case DType::I8:
    return visitor(int8_t{});
  case DType::U8:
    return visitor(uint8_t{});
  case DType::Bool:
    return visitor(Boolean{});
  case DType::U16:
    return visitor(uint16_t{});
  case DType::U32:
    return visitor(uint32_t{});
  case DType::U64:
    return visitor(uint64_t{});
  }
  fail("unknown element type ", static_cast<int>(type));
}

template <typename From, typename To, typename Stride>
void convertEach(const std::byte *source, Stride stride, std::byte *destination,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * stride * int64_t{sizeof(From)},
                sizeof(From));
    const To result = narrow<To>(widen(value));
    std::memcpy(destination + i * int64_t{sizeof(To)}, &result, sizeof(To));
  }
}

constexpr std::array<std::string_view, 13> kNames = {
    "F32", "BF16", "F16",  "F64", "I64", "I32", "I16",
    "I8",  "U8",   "BOOL", "U16", "U32", "U64"};

} // namespace

int64_t sizeOf(DType type) {
  int64_t size = 0;
  visit(type, [&](auto element) { size = sizeof(element); });
  return size;
}

bool isFloat(DType type) { return type <= DType::F64; }

bool isUnsigned(DType type) { return type >= DType::U8 && type != DType::Bool; }

std::string_view nameOf(DType type) {
  return kNames.at(static_cast<size_t>(type));
}

std::optional<DType> parseDType(std::string_view name) {
  const auto *found = std::ranges::find(kNames, name);
  if (found == kNames.end())
    return std::nullopt;
  return static_cast<DType>(found - kNames.begin());
}

void convert(const void *source, DType from, int64_t stride, void *destination,
             DType to, int64_t count) {
  if (from == to && stride == 1 && from != DType::Bool) {
    std::memmove(destination, source, count * sizeOf(from));
    return;
  }
  const auto *in = static_cast<const std::byte *>(source);
  auto *out = static_cast<std::byte *>(destination);
  visit(from, [&]<typename From>(From) {
    visit(to, [&]<typename To>(To) {
      // A stride known at compile time lets the loop vectorize.
      if (stride == 1)
        convertEach<From, To>(in, std::integral_constant<int64_t, 1>(), out,
                              count);
      else if (stride == 0)
        convertEach<From, To>(in, std::integral_constant<int64_t, 0>(), out,
                              count);
      else
        convertEach<From, To>(in, stride, out, count);
    });
  });
}

} // namespace memopt
