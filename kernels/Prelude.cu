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

// A program that is planned for another card keeps to that card's instructions.
#define HAS_WARP_GROUPS (PLANNED_ARCH == 900 && __CUDA_ARCH__ == 900)

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// Unless it is told how many blocks must fit a multiprocessor, the compiler
// spills to gain occupancy, and any stack costs memory for every thread that
// the chip can hold.
#define KERNEL(blocks)                                                         \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks)
// A kernel that indexes its arguments would otherwise copy them to its stack.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
// Over the elements that a thread of a fused kernel holds.
#define EACH_CHUNK UNROLL for (int k = 0; k < kChunks; ++k)
#define EACH_IN_PACK UNROLL for (int j = 0; j < kWidth; ++j)
#define EACH EACH_CHUNK EACH_IN_PACK

constexpr u32 kWholeWarp = 0xFFFFFFFF;

// A kernel may be launched before the last has ended, and touches no memory
// until then. It lets no kernel start earlier still, since some of cuBLAS's
// read too soon.
INLINE void takeTurn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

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

// Rounding two values takes a quarter of the time of the instruction for one.
INLINE u32 packBf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
#endif
}
template <typename Wide>
INLINE void narrow(bf16 &to, Wide x) {
  to.bits = packBf16(x, 0);
}
template <typename Wide>
INLINE void narrow(f16 &to, Wide x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(static_cast<float>(x)));
}

template <typename Half>
INLINE u32 packPair(float low, float high) {
  Half halves[2];
  narrow(halves[0], low);
  narrow(halves[1], high);
  return u32{halves[1].bits} << 16 | halves[0].bits;
}
template <>
INLINE u32 packPair<bf16>(float low, float high) {
  return packBf16(low, high);
}

template <typename Stored, typename Wide>
INLINE Wide roundTo(Wide x) {
  Stored stored;
  narrow(stored, x);
  return widen(stored);
}
template <>
INLINE float roundTo<bf16>(float x) {
  return __uint_as_float(packBf16(0, x));
}

// Shorter than CUDA's functions, with a relative error below 1e-4.
INLINE float quickDivide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE float quickExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float quickExp(float x) { return quickExp2(x * 1.44269504f); }
INLINE float quickErf(float x) {
  // A minimax fit of log2(erfc(a)) / a, which falls without end.
  const float a = fabsf(x);
  const float slope =
      (((-0.00294415767f * a + 0.0295900423f) * a - 0.148665622f) * a -
       0.918509364f) *
          a -
      1.62788904f;
  return a < 0x1p-7f ? 1.12837917f * x : copysignf(1 - quickExp2(slope * a), x);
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

// What this reads is the first to leave the cache, so it does not wait for
// earlier results to be written back.
template <typename Wide, int Width, typename T>
INLINE void loadOnce(Wide (&to)[Width], const T *from) {
  constexpr int kWords = sizeof(T) * Width / sizeof(uint4);
  if constexpr (kWords == 0) {
    loadPack(to, from);
  } else {
    union {
      uint4 words[kWords];
      T values[Width];
    } pack;
    UNROLL for (int j = 0; j < kWords; ++j)
      pack.words[j] = __ldcs(reinterpret_cast<const uint4 *>(from) + j);
    UNROLL for (int j = 0; j < Width; ++j) to[j] = widen(pack.values[j]);
  }
}

INLINE void prefetch(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename Wide, int Width, typename T>
INLINE void storePack(T *to, const Wide (&from)[Width]) {
  Pack<T, Width> pack;
  UNROLL for (int j = 0; j < Width; ++j) narrow(pack.values[j], from[j]);
  *reinterpret_cast<Pack<T, Width> *>(to) = pack;
}

template <int Width>
INLINE void storePack(bf16 *to, const float (&from)[Width]) {
  if constexpr (Width == 1) {
    narrow(*to, from[0]);
  } else {
    Pack<u32, Width / 2> pack;
    UNROLL for (int j = 0; j < Width; j += 2)
      pack.values[j / 2] = packBf16(from[j], from[j + 1]);
    *reinterpret_cast<Pack<u32, Width / 2> *>(to) = pack;
  }
}

// One of a kernel's arguments, with the strides of its leading axes.
template <int Position, typename T, i64 First = 0, i64 Second = 0,
          i64 Third = 0>
struct View {
  using Element = T;
  static constexpr i64 kSecondStride = Second;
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
#if __CUDA_ARCH__ >= 800
  INLINE float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};
struct Min {
  template <typename T>
  INLINE T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

// Finite, so that a masked element less this level is no NaN.
constexpr float kLowestFloat = -0x1.fffffep127f;

// Returns what scales a sum of exp(x - level) to the new level.
INLINE float raiseLevel(float &level, float peak) {
  const float before = level;
  level = Max()(level, peak);
  return expf(before - level);
}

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

// Four matrices of 8 by 8 from shared memory. Each lane gives one line's address.
template <bool Transposed>
INLINE void loadMatrices(u32 (&to)[4], u32 address) {
  if constexpr (Transposed)
    asm volatile(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
        : "r"(address)
        : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

// Adds the product of 16 x 16 by 16 x 8, on tensor cores of that depth.
template <bool IsBf16, int Depth>
INLINE void multiplyAdd(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#define WHOLE_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "           \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                  \
      : SUMS                                                                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (IsBf16)
    WHOLE_MMA("bf16");
  else if constexpr (Depth == 16 && __CUDA_ARCH__ >= 800)
    WHOLE_MMA("f16");
  else
  UNROLL for (int half = 0; half < 2; ++half)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : SUMS
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}

// Eight draws of 16 bits, those from index 8 * `counter` on: the values of
using Draws = memopt::Philox<>;

INLINE i64 draw(i64 key, u64 index) { return Draws(key, index / 8)[index % 8]; }

// `first` is a multiple of `Width`, which divides 8.
template <int Width>
INLINE void drawPack(i64 (&to)[Width], i64 key, u64 first) {
  const Draws draws(key, first / 8);
  UNROLL for (int j = 0; j < Width; ++j)
    to[j] = draws[(Width == 8 ? 0 : first % 8) + j];
}

// Which of the positions from `first` on is `wanted`.
template <int Width>
INLINE void matchPack(bool (&to)[Width], i64 first, i64 wanted) {
  const u32 slot = Min()(u64(wanted) - u64(first), u64(Width));
  UNROLL for (int j = 0; j < Width; ++j) to[j] = slot == j;
}

// The entry that an index names, counting from the end if it is negative, or -1
// if there is none.
INLINE i64 findEntry(i64 index, i64 entries) {
  index += index < 0 ? entries : 0;
  return index >= 0 && index < entries ? index : -1;
}

INLINE u64 globalThread() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
