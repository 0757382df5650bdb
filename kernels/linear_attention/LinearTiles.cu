// Products of tiles in shared memory and strips in registers, by each warp for
// itself: on tensor cores where the card and the type allow, else in float. A
// block has a warp for every 16 tokens of a chunk.

using Element = Query::Element;

constexpr bool kUsesMma =
    kMmaDepth > 0 && __CUDA_ARCH__ >= (kIsBf16 ? 800 : 750);
constexpr bool kCopiesAsync = PLANNED_ARCH >= 800 && __CUDA_ARCH__ >= 800;
// The elements of 16 bytes.
constexpr int kPack = 16 / sizeof(Element);

INLINE int lane() { return threadIdx.x % 32; }
INLINE int firstRowOfWarp() { return threadIdx.x / 32 * 16; }

// A warp's 16 rows of a matrix, in mma's layout for sums.
template <int Columns>
struct Strip {
  float at[Columns / 8][4] = {};
};

// The compiler would turn a sum with such a number into a bitwise or, which no
// address can take as its constant offset, and so needs a register for each.
INLINE int conceal(int number) {
  asm("" : "+r"(number));
  return number;
}
INLINE int rowOf(int e) {
  return conceal(firstRowOfWarp() + lane() / 4) + e / 2 * 8;
}
INLINE int columnOf(int n, int e) {
  return conceal(lane() % 4 * 2) + (n * 8 + e % 2);
}

// Calls `visit(element, row, column)` for those that the thread holds.
template <int Columns, typename Visit>
INLINE void forEach(Strip<Columns> &strip, Visit visit) {
  UNROLL for (int n = 0; n < Columns / 8; ++n)
    UNROLL for (int e = 0; e < 4; ++e)
      visit(strip.at[n][e], rowOf(e), columnOf(n, e));
}

// To rows of `Stride` elements.
template <int Stride, int Columns>
INLINE void storeStrip(Element *to, const Strip<Columns> &strip) {
  to += rowOf(0) * Stride + columnOf(0, 0);
  UNROLL for (int n = 0; n < Columns / 8; ++n)
    UNROLL for (int e = 0; e < 4; e += 2) {
      const float pair[2] = {strip.at[n][e], strip.at[n][e + 1]};
      storePack(to + e / 2 * 8 * Stride + n * 8, pair);
    }
}

// Starts to copy 16 bytes, or to write zeros.
INLINE void copyPack(void *to, const void *from, bool exists) {
  if constexpr (kCopiesAsync)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     u32(__cvta_generic_to_shared(to))),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
  else
    *static_cast<uint4 *>(to) =
        exists ? *static_cast<const uint4 *>(from) : uint4{};
}

INLINE void awaitTiles() {
  if constexpr (kCopiesAsync)
    asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// A tile as a factor of a product, as it lies or transposed.
template <int Rows, int Columns, int Stride, bool IsTransposed>
struct Factor {
  static constexpr int kRows = Rows, kColumns = Columns;

  static INLINE int offsetOf(int row, int column) {
    return IsTransposed ? column * Stride + row : row * Stride + column;
  }
  INLINE float get(int row, int column) const {
    return widen(data[offsetOf(row, column)]);
  }

  // 16 x 16 elements, in mma's layout for a left factor or for two right ones.
  template <bool IsLeft>
  INLINE void loadBlock(u32 (&to)[4], int row, int column) const {
    const int inner = lane() / 8 % 2 * 8, outer = lane() / 16 * 8;
    const int own = offsetOf(IsLeft ? inner : outer, IsLeft ? outer : inner) +
                    lane() % 8 * Stride;
    const u32 first = conceal(__cvta_generic_to_shared(data + own));
    loadMatrices<IsTransposed>(to, first + offsetOf(row, column) * 2);
  }

  const Element *data;
};

// A spare pack puts neighbouring rows in different banks.
template <int Rows, int Columns>
struct alignas(16) Tile {
  static constexpr int kStride = Columns + kPack;

  INLINE Factor<Rows, Columns, kStride, false> plain() const { return {at[0]}; }
  INLINE Factor<Columns, Rows, kStride, true> transposed() const {
    return {at[0]};
  }

  // What lies past `rows` and `columns` becomes zero.
  template <i64 Stride, bool IsAligned = true>
  INLINE void load(const Element *from, int rows = Rows,
                   int columns = Columns) {
    constexpr u32 kPacks = Columns / kPack;
    if constexpr (IsAligned && kThreads % kPacks == 0) {
      // In this form, the compiler sees that the packs are a constant apart.
      constexpr int kGap = kThreads / kPacks;
      const int row = conceal(threadIdx.x / kPacks);
      const int column = threadIdx.x % kPacks * kPack;
      const Element *own = from + row * Stride + column;
      UNROLL for (int skipped = 0; skipped < Rows; skipped += kGap) {
        const bool exists = row + skipped < rows && column < columns;
        if (Rows % kGap == 0 || row + skipped < Rows)
          copyPack(&at[row + skipped][column],
                   own + skipped * Stride, exists);
      }
    } else {
      constexpr u32 kWidth = IsAligned ? kPack : 1;
#pragma unroll 1
      for (u32 index = threadIdx.x * kWidth; index < Rows * Columns;
           index += kThreads * kWidth) {
        const int row = index / Columns, column = index % Columns;
        const bool exists = row < rows && column < columns;
        const Element *source = from + row * Stride + column;
        if constexpr (IsAligned)
          copyPack(&at[row][column], source, exists);
        else
          at[row][column] = exists ? *source : Element{};
      }
    }
  }

  Element at[Rows][kStride];
};

using Square = Tile<kChunk, kChunk>;

template <int Columns, typename Right>
INLINE void addBlockProduct(Strip<Columns> &sums, const u32 (&left)[4],
                            const Right &right, int depth) {
  UNROLL for (int n = 0; n < Columns / 8; n += 2) {
    u32 block[4];
    right.template loadBlock<false>(block, n * 8, depth);
    multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n], left, block[0], block[1]);
    multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n + 1], left, block[2], block[3]);
  }
}

template <int Columns, typename Right>
INLINE void addOuterProduct(Strip<Columns> &sums, float upper, float lower,
                            const Right &right, int depth) {
  UNROLL for (int n = 0; n < Columns / 8; ++n)
    UNROLL for (int e = 0; e < 2; ++e) {
      const float factor = right.get(columnOf(n, e), depth);
      sums.at[n][e] += upper * factor;
      sums.at[n][e + 2] += lower * factor;
    }
}

// sums += the warp's rows of left * right'
template <int Columns, typename Left, typename Right>
INLINE void addProduct(Strip<Columns> &sums, const Left &left,
                       const Right &right) {
  static_assert(Right::kRows == Columns && Right::kColumns == Left::kColumns);
  if constexpr (kUsesMma) {
    // Unrolled, it would load so far ahead that registers spill.
#pragma unroll 1
    for (int depth = 0; depth < Left::kColumns; depth += 16) {
      u32 block[4];
      left.template loadBlock<true>(block, conceal(firstRowOfWarp()), depth);
      addBlockProduct(sums, block, right, depth);
    }
  } else {
#pragma unroll 2
    for (int depth = 0; depth < Left::kColumns; ++depth)
      addOuterProduct(sums, left.get(rowOf(0), depth),
                      left.get(rowOf(2), depth), right, depth);
  }
}

// sums += left * right'
template <int Columns, int Depth, typename Right>
INLINE void addProduct(Strip<Columns> &sums, const Strip<Depth> &left,
                       const Right &right) {
  static_assert(Right::kRows == Columns && Right::kColumns == Depth);
  if constexpr (kUsesMma) {
    UNROLL for (int n = 0; n < Depth / 8; n += 2) {
      u32 block[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float *pair = &left.at[n + i / 2][i % 2 * 2];
        block[i] = packPair<Element>(pair[0], pair[1]);
      }
      addBlockProduct(sums, block, right, n * 8);
    }
  } else {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      const auto take = [&](float held) {
        return __shfl_sync(kWholeWarp, held, holder, 4);
      };
      UNROLL for (int n = 0; n < Depth / 8; ++n)
        UNROLL for (int e = 0; e < 2; ++e)
          addOuterProduct(sums, take(left.at[n][e]), take(left.at[n][e + 2]),
                          right, n * 8 + 2 * holder + e);
    }
  }
}

template <typename Layout>
INLINE Layout &viewShared() {
  extern __shared__ uint4 linearMemory[];
  return *reinterpret_cast<Layout *>(linearMemory);
}
