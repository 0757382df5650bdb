#ifndef MEMOPT_BASE_RANDOM_H
#define MEMOPT_BASE_RANDOM_H

#include "base/Philox.h"

#include <cstdint>

namespace memopt {

/// Dropout compares draws of this many values with a threshold.
constexpr int64_t kRandomRange = 65536;

/// The SplitMix64 step: a bijection that spreads every input bit.
constexpr uint64_t mixBits(uint64_t value) {
  value += 0x9E3779B97F4A7C15ULL;
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBULL;
  return value ^ (value >> 31U);
}

/// Draws in [0, kRandomRange) as a pure function of a key and an index. Eight
/// neighbouring indices share one Philox call, which this remembers.
class RandomDraws {
public:
  int64_t operator()(int64_t key, int64_t index) {
    const auto position = static_cast<uint64_t>(index);
    if (key != lastKey || position / 8 != lastCounter) {
      lastKey = key;
      lastCounter = position / 8;
      draws = Philox(static_cast<uint64_t>(key), lastCounter);
    }
    return draws[position % 8];
  }

private:
  int64_t lastKey = 0;
  uint64_t lastCounter = UINT64_MAX;
  Philox<> draws{0, 0};
};

/// An element is kept when its draw is at least this.
constexpr int64_t dropThreshold(double ratio) {
  return static_cast<int64_t>(ratio * 2 * kRandomRange + 1) / 2;
}

} // namespace memopt

#endif
