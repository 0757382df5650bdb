#ifndef MEMOPT_BASE_PHILOX_H
#define MEMOPT_BASE_PHILOX_H

// NVRTC compiles this text too, so it includes nothing.

#ifdef __CUDACC__
#define MEMOPT_ANYWHERE __device__ __forceinline__
#else
#define MEMOPT_ANYWHERE constexpr
#endif

namespace memopt {

struct Halves {
  unsigned low, high;
};

MEMOPT_ANYWHERE Halves multiplyWide(unsigned lhs, unsigned rhs) {
  Halves product{};
#ifdef __CUDACC__
  // Written in C++, this can become a product of 64-bit numbers.
  asm("{ .reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(lhs), "r"(rhs));
#else
  const unsigned long long wide = 1ULL * lhs * rhs;
  product = {static_cast<unsigned>(wide), static_cast<unsigned>(wide >> 32U)};
#endif
  return product;
}

/// Philox4x32 (Salmon et al., SC 2011). Seven rounds are the fewest that pass
/// BigCrush.
template <int Rounds = 7>
struct Philox {
  MEMOPT_ANYWHERE Philox(unsigned long long key, unsigned long long counter)
      : a(static_cast<unsigned>(counter)),
        b(static_cast<unsigned>(counter >> 32U)) {
    auto keyLow = static_cast<unsigned>(key);
    auto keyHigh = static_cast<unsigned>(key >> 32U);
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      const Halves first = multiplyWide(0xD2511F53U, a);
      const Halves second = multiplyWide(0xCD9E8D57U, c);
      a = second.high ^ b ^ keyLow;
      b = second.low;
      c = first.high ^ d ^ keyHigh;
      d = first.low;
      keyLow += 0x9E3779B9U;
      keyHigh += 0xBB67AE85U;
    }
  }

  /// Each word is a pair of 16-bit draws.
  MEMOPT_ANYWHERE unsigned pairAt(unsigned index) const {
    return index < 2 ? (index == 0 ? a : b) : (index == 2 ? c : d);
  }
  MEMOPT_ANYWHERE long long operator[](unsigned slot) const {
    return pairAt(slot / 2) >> slot % 2 * 16 & 0xFFFFU;
  }

  unsigned a, b, c = 0, d = 0;
};

} // namespace memopt

#endif
