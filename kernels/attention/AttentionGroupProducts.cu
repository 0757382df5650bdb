// The products of tiles on sm_90, by four warps together. They read
// shared memory themselves, and run on until awaitProducts.

#if USES_WARP_GROUPS
// Keeps the compiler from moving a use of these registers past this point.
template <int Columns>
INLINE void pin(Strip<Columns> &strip) {
  EACH_OF(Columns) asm volatile("" : "+f"(strip.at[n][e])::"memory");
}

template <typename... Strips>
INLINE void awaitProducts(Strips &...strips) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(strips), ...);
}

// A matrix descriptor, in units of 16 bytes: the start, the distance between
// runs of 8 rows in both of its fields, and the swizzle.
template <int Rows, int Depth>
INLINE u64 describe(const Tile<Rows, Depth> &tile, u32 row, u32 column) {
  constexpr u32 kRun = 64;
  const u32 start =
      static_cast<u32>(__cvta_generic_to_shared(&tile)) / 16 % 0x4000;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(start +
            (((column / 64 * Rows + row) * 8 + column % 64 / 8) | kRun << 16)),
        "n"(kRun | 1 << 30));
  return descriptor;
}

#define SUMS_4(n)                                                              \
  "+f"(sums.at[n][0]), "+f"(sums.at[n][1]), "+f"(sums.at[n][2]),               \
      "+f"(sums.at[n][3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32                                                               \
  FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA(shape, ...)                                                      \
  if constexpr (kIsBf16)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape                         \
                 ".f32.bf16.bf16 " __VA_ARGS__);                               \
  else                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." shape                         \
                 ".f32.f16.f16 " __VA_ARGS__)

template <int Adds>
INLINE void multiplyTiles(Strip<32> &sums, u64 left, u64 right) {
  WGMMA("m64n32k16",
        "{" FIRST_16 "}, %16, %17, %18, 1, 1, 0, 0;" : SUMS_16(0) : "l"(left),
        "l"(right), "n"(Adds));
}
template <int Adds>
INLINE void multiplyTiles(Strip<64> &sums, u64 left, u64 right) {
  WGMMA("m64n64k16", "{" FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;" : SUMS_16(0),
        SUMS_16(4) : "l"(left), "l"(right), "n"(Adds));
}

// own * other', of which `Size` columns are not zero.
template <int Size, int Depth>
INLINE Strip<kStep> multiplyRows(const Tile<kOwn, Depth> &own,
                                 const Tile<kStep, Depth> &other) {
  Strip<kStep> sums;
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  multiplyTiles<0>(sums, describe(own, 0, 0), describe(other, 0, 0));
  UNROLL for (int k = 16; k < Size; k += 16)
    multiplyTiles<1>(sums, describe(own, 0, k), describe(other, 0, k));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  return sums;
}

// sums += weights * this slice of other
template <int Width>
INLINE void mixRows(Strip<Width> &sums, const Strip<kStep> &weights,
                    const Tile<kStep, Width * kSlices> &other) {
  u32 packed[kStep / 16][4];
  UNROLL for (int k = 0; k < kStep / 16; ++k) {
    packOperand(packed[k], weights, 2 * k);
    UNROLL for (u32 &pair : packed[k]) asm volatile("" : "+r"(pair)::"memory");
  }
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < kStep / 16; ++k) {
    const u32(&a)[4] = packed[k];
    UNROLL for (int n = 0; n < Width / 8; n += 8) {
      WGMMA("m64n64k16", "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
            : SUMS_16(n), SUMS_16(n + 4)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
              "l"(describe(other, 16 * k, slice() * Width + 8 * n)));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
#endif
