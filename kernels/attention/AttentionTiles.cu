// Attention in 16 bits by tiles, after FlashAttention-2 (Dao, 2023). A block
// owns kOwn queries or keys, 16 for each warp, and steps through the tiles of
// the other side that the pattern lets it meet. Tiles.h chooses the sizes.

using Element = Query::Element;

constexpr bool kListsWholeTiles = kBlockSize % kOwn == 0;
// Warp groups need fewer registers, unless each pair has a bias.
constexpr bool kIsLean = USES_WARP_GROUPS && !kBiasVariesByQuery &&
                         kListsWholeTiles && kKeyDepth + kValueDepth == 128;
// A dense pattern then just fits one more block on a multiprocessor.
#ifdef SPILLS_FAIL
constexpr bool kIsTight =
    kIsLean && kWindow == 0 && kBlockSize == 0 && !kIsPacked && kSoftcap == 0;
#else
constexpr bool kIsTight = false;
#endif
constexpr int kResidentQueryBlocks = kIsLean ? 3 + kIsTight : 1;
constexpr int kResidentKeyBlocks = kIsTight ? 3 : 1;
constexpr float kLog2E = 1.4426950408889634F;

constexpr bool kCopiesAsync = kMmaDepth == 16 && __CUDA_ARCH__ >= 800;
// With one stage, small tiles wait in registers while the last are read.
constexpr bool kHoldsTiles =
    kStages == 1 && !kCopiesAsync && kKeyDepth + kValueDepth <= 256;

// The threads that compute one slice of the sums.
constexpr int kCrew = 2 * kOwn;
INLINE u32 placeInCrew() { return thread() % kCrew; }
INLINE int slice() { return thread() / kCrew; }

// Swizzled, it has panels of 64 columns in what wgmma calls the 128-byte
// swizzle. Otherwise 8 spare columns put neighbouring rows in different banks.
template <int Rows, int Depth>
struct alignas(kIsSwizzled ? 1024 : 16) Tile {
  static constexpr int kLine = kIsSwizzled ? 64 : Depth;

  INLINE Element *packAt(u32 row, u32 column) {
    if constexpr (kIsSwizzled)
      return &panels[column / kLine][row][column % kLine ^ row % 8 * 8];
    return &panels[0][row][column];
  }
  INLINE const Element *at(u32 row, u32 column) const {
    return const_cast<Tile *>(this)->packAt(row, column / 8 * 8) + column % 8;
  }

  Element panels[Depth / kLine][Rows][kIsSwizzled ? kLine : kLine + 8];
};

template <typename Layout>
INLINE Layout &viewShared() {
  static_assert(sizeof(Layout) <= kSharedBytes);
  extern __shared__ __align__(1024) unsigned char sharedMemory[];
  return *reinterpret_cast<Layout *>(sharedMemory);
}

// Comes between a thread's copies to tiles and the barrier.
INLINE void publishTiles() {
  if constexpr (kCopiesAsync)
    asm volatile("cp.async.wait_all;" ::: "memory");
  if constexpr (USES_WARP_GROUPS)
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A tile of `Size` features on its way to shared memory, so that its loads
// overlap arithmetic. If it is `Held`, it waits in registers until `store`.
template <int Rows, int Size, int Depth, bool Held = kHoldsTiles>
struct Staged {
  using Target = Tile<Rows, Depth>;
  static constexpr int kPacks = Target::kLine / 8;
  static constexpr int kPanels = Depth / Target::kLine;
  static constexpr int kPasses = (Rows * kPacks + kThreads - 1) / kThreads;
  static constexpr int kRowsPerPass = kThreads / kPacks;

  // Features past the last are zero. Positions past the last repeat it, and
  // their scores are hidden.
  template <typename Tensor, int Padded>
  INLINE void load(Target &tile, const Arguments &arguments, const Row &row,
                   int head, int first) {
    const int positions = kIsPacked ? row.length : Padded;
    const auto find = [&](i64 position, int i) {
      return row.at<Tensor>(arguments, position, head) + columnOf(i);
    };
    if (kThreads % kPacks == 0 &&
        ((!kIsPacked && Padded % Rows == 0) || first + Rows <= positions)) {
      // In this form, the compiler sees that the packs are a constant apart.
      const Element *own = find(i64{first} + rowOf(0), 0);
    UNROLL for (int i = 0; i < kPasses; ++i)
        fetch(tile, i, own + i * kRowsPerPass * Tensor::kSecondStride);
    } else {
      UNROLL for (int i = 0; i < kPasses; ++i)
        fetch(tile, i, find(min(first + rowOf(i), positions - 1), i));
    }
  }

  INLINE void store(Target &tile) const {
    if constexpr (Held) {
      UNROLL for (int i = 0; i < kPasses; ++i)
        UNROLL for (int panel = 0; panel < kPanels; ++panel)
          if (exists(i))
            *reinterpret_cast<uint4 *>(placeOf(tile, i, panel)) = held[i][panel];
    }
  }

private:
  INLINE void fetch(Target &tile, int i, const Element *from) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      if (!exists(i))
        continue;
      const int skipped = panel * Target::kLine;
      const bool isFeature = Size == Depth || skipped + columnOf(i) < Size;
      const Element *source = from + (isFeature ? skipped : -columnOf(i));
      if constexpr (kCopiesAsync) {
        const u32 to = __cvta_generic_to_shared(placeOf(tile, i, panel));
        if constexpr (Size == Depth)
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to),
                       "l"(source) : "memory");
        else
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                       "l"(source), "r"(isFeature ? 16 : 0) : "memory");
      } else {
        (Held ? held[i][panel] : *reinterpret_cast<uint4 *>(placeOf(tile, i, panel))) =
            isFeature ? *reinterpret_cast<const uint4 *>(source) : uint4{};
      }
    }
  }

  static INLINE Element *placeOf(Target &tile, int i, int panel) {
    // The swizzle repeats after 8 rows.
    if constexpr (kIsSwizzled && kRowsPerPass % 8 == 0)
      return tile.packAt(rowOf(0), columnOf(0)) + (panel * Rows + i * kRowsPerPass) * 64;
    return tile.packAt(rowOf(i), panel * Target::kLine + columnOf(i));
  }
  static INLINE bool exists(int i) {
    return Rows * kPacks % kThreads == 0 || rowOf(i) < Rows;
  }
  static INLINE int rowOf(int i) { return (i * u32{kThreads} + thread()) / kPacks; }
  static INLINE int columnOf(int i) {
    return (i * u32{kThreads} + thread()) % kPacks * 8;
  }

  uint4 held[kPasses][kPanels];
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

INLINE int firstRowOfWarp() { return placeInCrew() / 32 * 16; }
INLINE int rowOf(int e) { return firstRowOfWarp() + lane() / 4 + e / 2 * 8; }
INLINE int columnOf(int n, int e) { return n * 8 + lane() % 4 * 2 + e % 2; }

// 16 columns of a strip, from its pack `first` on, as the left side of a product.
INLINE void packOperand(u32 (&to)[4], const Strip<kStep> &strip, int first) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float *pair = &strip.at[first + i / 2][i % 2 * 2];
    to[i] = packPair<Element>(pair[0], pair[1]);
  }
}
