// What all generated kernels share. NVRTC compiles it without any header.

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// Without the 1, the compiler spills to gain occupancy, and any stack costs
// memory for every thread that the chip can hold.
#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads, 1)
// Over the elements that a thread of a fused kernel holds.
#define EACH_CHUNK UNROLL for (int k = 0; k < kChunks; ++k)
#define EACH_IN_PACK UNROLL for (int j = 0; j < kWidth; ++j)
#define EACH EACH_CHUNK EACH_IN_PACK

constexpr u32 kWholeWarp = 0xFFFFFFFF;

INLINE float infinity() { return __int_as_float(0x7F800000); }

template <int Count>
struct Addresses {
  void *at[Count];
};

// Kernels compute in float and i64, whatever is stored.
template <typename Integer>
INLINE i64 widen(Integer x) {
  return x;
}
INLINE float widen(float x) { return x; }
INLINE float widen(double x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }
INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <typename Stored, typename Wide>
INLINE void narrow(Stored &to, Wide x) {
  to = static_cast<Stored>(x);
}
template <typename Wide>
INLINE void narrow(bf16 &to, Wide x) {
  const float wide = x;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(wide));
#else
  const u32 bits = __float_as_uint(wide);
  to.bits = wide != wide ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}
template <typename Wide>
INLINE void narrow(f16 &to, Wide x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(static_cast<float>(x)));
}

template <typename Stored, typename Wide>
INLINE Wide roundTo(Wide x) {
  Stored stored;
  narrow(stored, x);
  return widen(stored);
}

// Neighbouring elements, moved 16 bytes at a time.
template <typename T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Pack {
  T values[Width];
};

template <typename Wide, int Width, typename T>
INLINE void loadPack(Wide (&to)[Width], const T *from) {
  const Pack<T, Width> pack = *reinterpret_cast<const Pack<T, Width> *>(from);
  UNROLL for (int j = 0; j < Width; ++j) to[j] = widen(pack.values[j]);
}

template <typename Wide, int Width, typename T>
INLINE void storePack(T *to, const Wide (&from)[Width]) {
  Pack<T, Width> pack;
  UNROLL for (int j = 0; j < Width; ++j) narrow(pack.values[j], from[j]);
  *reinterpret_cast<Pack<T, Width> *>(to) = pack;
}

// One of a kernel's arguments, with the strides of its leading axes.
template <int Position, typename T, i64 First = 0, i64 Second = 0,
          i64 Third = 0>
struct View {
  using Element = T;
  template <int Count>
  static INLINE T *at(const Addresses<Count> &addresses, i64 first = 0,
                      i64 second = 0, i64 third = 0) {
    return static_cast<T *>(addresses.at[Position]) + first * First +
           second * Second + third * Third;
  }
};

struct Sum {
  template <typename T>
  INLINE T operator()(T a, T b) const {
    return a + b;
  }
};
// A NaN operand gives NaN, as in PyTorch.
struct Max {
  template <typename T>
  INLINE T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};
struct Min {
  template <typename T>
  INLINE T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

// Combines the values of each run of `Threads` threads, in a fixed order. That
// is a power of two or a multiple of 32, and a block has `Runs` runs.
template <int Threads, int Runs = 1, typename T, typename Combine>
INLINE T reduceThreads(T value, Combine combine) {
  UNROLL for (int mask = (Threads < 32 ? Threads : 32) / 2; mask > 0; mask /= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, mask));
  if constexpr (Threads > 32) {
    constexpr int kWarps = Threads / 32;
    __shared__ T ofWarp[Runs * kWarps];
    __syncthreads();
    if (threadIdx.x % 32 == 0)
      ofWarp[threadIdx.x / 32] = value;
    __syncthreads();
    const T *ofRun = ofWarp + threadIdx.x / Threads * kWarps;
    value = ofRun[0];
    UNROLL for (int warp = 1; warp < kWarps; ++warp)
      value = combine(value, ofRun[warp]);
  }
  return value;
}

// Adds up the column sums that each of a block's `Runs` runs holds, and stores
// those among the first `count`.
template <int Threads, int Runs, int Width, typename T>
INLINE void storeColumnSums(T *to, i64 count, const float (&sums)[Width]) {
  if constexpr (Runs == 1) {
    if (threadIdx.x * Width < count)
      storePack(to + threadIdx.x * Width, sums);
  } else {
    constexpr int kSpan = Threads * Width;
    __shared__ float shared[Runs * kSpan];
    __syncthreads();
    UNROLL for (int j = 0; j < Width; ++j)
      shared[threadIdx.x * Width + j] = sums[j];
    __syncthreads();
    for (int i = threadIdx.x; i < kSpan && i < count; i += Threads * Runs) {
      float total = 0;
      UNROLL for (int run = 0; run < Runs; ++run)
        total += shared[run * kSpan + i];
      narrow(to[i], total);
    }
  }
}

// Eight draws of 16 bits: the values of RandomDraws in format/Random.h.
struct Draws {
  INLINE Draws(i64 key, u64 index) {
    u32 a = index / 8, b = index / 8 >> 32, c = 0, d = 0;
    u32 keyLow = key, keyHigh = static_cast<u64>(key) >> 32;
    UNROLL for (int round = 0; round < 7; ++round) {
      const u64 first = 0xD2511F53ULL * a, second = 0xCD9E8D57ULL * c;
      a = static_cast<u32>(second >> 32) ^ b ^ keyLow;
      b = second;
      c = static_cast<u32>(first >> 32) ^ d ^ keyHigh;
      d = first;
      keyLow += 0x9E3779B9;
      keyHigh += 0xBB67AE85;
    }
    low = u64{b} << 32 | a;
    high = u64{d} << 32 | c;
  }
  INLINE i64 operator[](u32 slot) const {
    return (slot < 4 ? low : high) >> slot % 4 * 16 & 0xFFFF;
  }
  u64 low, high;
};

INLINE i64 draw(i64 key, u64 index) { return Draws(key, index)[index % 8]; }

// `first` is a multiple of `Width`, which divides 8.
template <int Width>
INLINE void drawPack(i64 (&to)[Width], i64 key, u64 first) {
  const Draws draws(key, first);
  UNROLL for (int j = 0; j < Width; ++j)
    to[j] = draws[(Width == 8 ? 0 : first % 8) + j];
}

// The entry that an index names, counting from the end if it is negative, or -1
// if there is none.
INLINE i64 findEntry(i64 index, i64 entries) {
  index += index < 0 ? entries : 0;
  return index >= 0 && index < entries ? index : -1;
}

INLINE u64 globalThread() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
