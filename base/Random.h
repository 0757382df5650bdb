#ifndef MEMOPT_BASE_RANDOM_H
#define MEMOPT_BASE_RANDOM_H

#include <array>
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

/// Philox4x32 (Salmon et al., SC 2011). Seven rounds are the fewest that pass
/// BigCrush.
constexpr std::array<uint32_t, 4> philox(uint64_t key, uint64_t counter,
                                         int rounds = 7) {
  std::array<uint32_t, 4> words = {static_cast<uint32_t>(counter),
                                   static_cast<uint32_t>(counter >> 32U), 0, 0};
  auto keyLow = static_cast<uint32_t>(key);
  auto keyHigh = static_cast<uint32_t>(key >> 32U);
  for (int round = 0; round < rounds; ++round) {
    const uint64_t first = 0xD2511F53ULL * words[0];
    const uint64_t second = 0xCD9E8D57ULL * words[2];
    words = {static_cast<uint32_t>(second >> 32U) ^ words[1] ^ keyLow,
             static_cast<uint32_t>(second),
             static_cast<uint32_t>(first >> 32U) ^ words[3] ^ keyHigh,
             static_cast<uint32_t>(first)};
    keyLow += 0x9E3779B9U;
    keyHigh += 0xBB67AE85U;
  }
  return words;
}

/// Draws in [0, kRandomRange) as a pure function of a key and an index. Eight
/// neighbouring indices share one Philox call, which this remembers. The CUDA
/// prelude's `draw` gives the same values.
class RandomDraws {
public:
  int64_t operator()(int64_t key, int64_t index) {
    const auto position = static_cast<uint64_t>(index);
    if (key != lastKey || position / 8 != lastCounter) {
      lastKey = key;
      lastCounter = position / 8;
      words = philox(static_cast<uint64_t>(key), lastCounter);
    }
    return (words[position % 8 / 2] >> (position % 2 * 16)) & 0xFFFFU;
  }

private:
  int64_t lastKey = 0;
  uint64_t lastCounter = UINT64_MAX;
  std::array<uint32_t, 4> words{};
};

/// An element is kept when its draw is at least this.
constexpr int64_t dropThreshold(double ratio) {
  return static_cast<int64_t>(ratio * 2 * kRandomRange + 1) / 2;
}

} // namespace memopt

#endif
