#ifndef MEMOPT_KERNELS_FP8_ROUNDING_H
#define MEMOPT_KERNELS_FP8_ROUNDING_H

// Rounding to e4m3. A scale is the least power of two that brings its values
// within ±448, and is NaN if one of them is not finite. Such a scale changes
// no digit of a value, so a tensor that is rounded in parts gets the same
// values, down to 2^-14 of the largest that shares the scale.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace memopt {

inline float chooseFp8Scale(float largest) {
  if (!std::isfinite(largest))
    return NAN;
  // 448 is 1.75 * 2^8, and a mantissa above 1.75 carries.
  const auto power = std::bit_cast<float>(
      (std::bit_cast<uint32_t>(largest) + 0x1FFFFFU) & 0x7F800000U);
  // A number that is divided by the scale of zeros must stay finite.
  return std::max(power / 256, 0x1p-60F);
}

/// To the nearest code, and the even one of two.
inline uint8_t encodeFp8(float value) {
  const float size = std::min(448.0F, std::abs(value));
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal =
      ((bits + 0x7FFFFU + ((bits >> 20U) & 1U)) >> 20U) - (120U << 3U);
  // At 2^14, a float's last place is e4m3's smallest step.
  const auto small = std::bit_cast<uint32_t>(size + 0x1p14F);
  return static_cast<uint8_t>((std::signbit(value) ? 0x80U : 0U) |
                              (size < 0x1p-6F ? small : normal));
}

} // namespace memopt

#endif
