// Attention in 16 bits by tiles, after FlashAttention-2 (Dao, 2023). A block
// owns 64 queries or keys, 16 for each warp, and steps through the tiles of the
// other side that the pattern lets it meet.

using Element = Query::Element;

constexpr int kOwn = 64;
constexpr int kDepth = (kKeySize + 15) / 16 * 16;
constexpr bool kListsWholeTiles = kBlockSize % kOwn == 0;
// Warp groups need fewer registers, unless each pair has a bias.
constexpr bool kIsLean =
    USES_WARP_GROUPS && !kBiasVariesByQuery && kListsWholeTiles;
// A dense pattern then just fits one more block on a multiprocessor.
#ifdef SPILLS_FAIL
constexpr bool kIsTight = kIsLean && kWindow == 0 && kBlockSize == 0;
#else
constexpr bool kIsTight = false;
#endif
constexpr int kResidentQueryBlocks = kIsLean ? 3 + kIsTight : 1;
constexpr int kResidentKeyBlocks = kIsTight ? 3 : 1;
// With two stages, the next step's tiles arrive while this step's are read.
// That takes more than the 48 KiB of shared memory that every card has.
constexpr int kStages = USES_WARP_GROUPS ? 2 : 1;
// The gradient's four tiles must fit those 48 KiB, and its sums the registers.
constexpr int kStep =
    (kDepth <= 64 ? 64 : 32) / (kIsGradient && !kIsLean ? 2 : 1);
constexpr float kLog2E = 1.4426950408889634F;

#if USES_WARP_GROUPS
// The layout that wgmma calls the 128-byte swizzle.
template <int Rows>
struct alignas(1024) Tile {
  INLINE Element *packAt(int row, int column) {
    return &at[row][column ^ row % 8 * 8];
  }
  Element at[Rows][kDepth];
};
#else
// The 8 spare columns put neighbouring rows in different banks.
template <int Rows>
struct alignas(16) Tile {
  INLINE Element *packAt(int row, int column) { return &at[row][column]; }
  Element at[Rows][kDepth + 8];
};
#endif

// A tile on its way to shared memory, so that its loads overlap arithmetic. It
// goes there directly if there are two stages, and else waits in registers.
template <int Rows>
struct Staged {
  static constexpr int kPacks = kDepth / 8;
  static constexpr int kPerThread = (Rows * kPacks + kThreads - 1) / kThreads;

  // Features past the last are zero. Positions past the last repeat it, and
  // their scores are hidden.
  template <typename Tensor, int Positions>
  INLINE void load(Tile<Rows> &tile, const Arguments &arguments, int batch,
                   int head, int first) {
    const auto find = [&](i64 position, int i) {
      return Tensor::at(arguments, batch, position, head) + columnOf(i);
    };
    if (kThreads % kPacks == 0 &&
        (Positions % Rows == 0 || first + Rows <= Positions)) {
      // In this form, the compiler sees that the packs are a constant apart.
      const Element *own = find(i64{first} + rowOf(0), 0);
    UNROLL for (int i = 0; i < kPerThread; ++i)
        fetch(tile, i, own + i * (kThreads / kPacks) * Tensor::kSecondStride);
    } else {
      UNROLL for (int i = 0; i < kPerThread; ++i)
        fetch(tile, i, find(min(first + rowOf(i), Positions - 1), i));
    }
  }
  INLINE void fetch(Tile<Rows> &tile, int i, const Element *from) {
    if constexpr (kStages == 2) {
      const u32 to = __cvta_generic_to_shared(tile.packAt(rowOf(0), columnOf(0)));
      // The swizzle repeats after 8 rows.
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                       to + i * u32{kThreads} * 16), "l"(from) : "memory");
    } else {
      held[i] = {};
      if (rowOf(i) < Rows && (kKeySize == kDepth || columnOf(i) < kKeySize))
        held[i] = *reinterpret_cast<const uint4 *>(from);
    }
  }
  INLINE void store(Tile<Rows> &tile) const {
    UNROLL for (int i = 0; i < kPerThread; ++i)
      if (kStages == 1 && rowOf(i) < Rows)
        *reinterpret_cast<uint4 *>(tile.packAt(rowOf(i), columnOf(i))) = held[i];
  }

  static INLINE int rowOf(int i) { return (i * u32{kThreads} + thread()) / kPacks; }
  static INLINE int columnOf(int i) {
    return (i * u32{kThreads} + thread()) % kPacks * 8;
  }

  uint4 held[kPerThread];
};

// A warp's 16 rows of a matrix, as mma lays them out: a thread holds two rows,
// and in each two neighbours of every 8 columns.
template <int Columns>
struct Strip {
  float at[Columns / 8][4] = {};
};
#define EACH_OF(columns)                                                       \
  UNROLL for (int n = 0; n < (columns) / 8; ++n)                               \
    UNROLL for (int e = 0; e < 4; ++e)

INLINE int firstRowOfWarp() { return thread() / 32 * 16; }
INLINE int rowOf(int e) { return firstRowOfWarp() + lane() / 4 + e / 2 * 8; }
INLINE int columnOf(int n, int e) { return n * 8 + lane() % 4 * 2 + e % 2; }

INLINE u32 packPair(float low, float high) {
  if constexpr (kIsBf16)
    return packBf16(low, high);
  Element halves[2];
  narrow(halves[0], low);
  narrow(halves[1], high);
  return u32{halves[1].bits} << 16 | halves[0].bits;
}

// 16 columns of a strip, from its pack `first` on, as the left side of a product.
INLINE void packOperand(u32 (&to)[4], const Strip<kStep> &strip, int first) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float *pair = &strip.at[first + i / 2][i % 2 * 2];
    to[i] = packPair(pair[0], pair[1]);
  }
}
