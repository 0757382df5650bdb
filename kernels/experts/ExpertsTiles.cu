// Tiles of 16-bit factors in shared memory, and the ways to fill them.

using Element = Lhs::Element;

constexpr int kStep = 64;
constexpr bool kCopiesAsync = kMmaDepth == 16 && __CUDA_ARCH__ >= 800;

// One side of a product: `Size` rows or columns of the result, by kStep of the
// depth. It lies as it does in global memory, which is dense along the depth if
// it `IsDeep`: in lines of 64 elements, in what wgmma calls the 128-byte
// swizzle.
template <int Size, bool IsDeep>
struct Tile {
  static constexpr bool kIsDeep = IsDeep;
  static constexpr int kLines = IsDeep ? Size : kStep;
  static constexpr int kWidth = IsDeep ? kStep : Size;
  static constexpr int kBytes = 2 * kStep * (Size < 64 ? 64 : Size);

  // Of the 8 elements from there on.
  static INLINE u32 offsetOf(u32 line, u32 along) {
    return (along / 64 * kLines + line) * 128 +
           (along % 64 / 8 ^ line % 8) * 16;
  }

  // The packs that a thread copies lie one below another.
  static constexpr int kLinesPerPass = kThreads / (kWidth / 8);
  static constexpr int kPasses = (kLines + kLinesPerPass - 1) / kLinesPerPass;
  static INLINE int ownLine(int pass) {
    return threadIdx.x / (kWidth / 8) + pass * kLinesPerPass;
  }
  static INLINE int ownAlong() { return threadIdx.x % (kWidth / 8) * 8; }

  // It gives zeros for a pack that does not `exist`, and reads nothing.
  static INLINE void copy(unsigned char *tile, int pass, const Element *from,
                         bool exists) {
    if (kLines < kLinesPerPass && ownLine(0) >= kLines)
      return;
    unsigned char *to =
        tile + offsetOf(ownLine(0), ownAlong()) + pass * kLinesPerPass * 128;
    if constexpr (kCopiesAsync)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       static_cast<u32>(__cvta_generic_to_shared(to))),
                   "l"(from), "r"(exists ? 16 : 0)
                   : "memory");
    else
      *reinterpret_cast<uint4 *>(to) =
          exists ? *reinterpret_cast<const uint4 *>(from) : uint4{};
  }
};

// Each of the loaders below fills a tile for each step in turn.

// The rows of a group's pairs.
template <typename Tensor, int Depth>
struct PairRows : Tile<kRows, true> {
  INLINE PairRows(const Arguments &arguments, const Task &task)
      : start(Tensor::at(arguments)), count(task.count) {
    UNROLL for (int pass = 0; pass < kPasses; ++pass)
      offsets[pass] =
          task.rowOf<Tensor>(arguments, min(ownLine(pass), count - 1)) - start;
  }

  INLINE void load(unsigned char *tile, int step) const {
    const int along = step * kStep + ownAlong();
    const bool exists = Depth % kStep == 0 || along < Depth;
    UNROLL for (int pass = 0; pass < kPasses; ++pass)
      copy(tile, pass, start + offsets[pass] + (exists ? along : 0),
           exists && ownLine(pass) < count);
  }

  const Element *start;
  Index offsets[kPasses];
  int count;
};

// Some features of all of a group's pairs, over which `expert_outer` sums.
template <typename Tensor, int Size, int Features>
struct PairColumns : Tile<Size, false> {
  using Base = Tile<Size, false>;

  INLINE void load(unsigned char *tile, int step) const {
    const int along = first + Base::ownAlong();
    UNROLL for (int pass = 0; pass < Base::kPasses; ++pass) {
      const int index = step * kStep + Base::ownLine(pass);
      const bool exists = index < task.count && along < Features;
      Base::copy(tile, pass,
                 exists ? task.rowOf<Tensor>(arguments, index) + along
                        : Tensor::at(arguments),
                 exists);
    }
  }

  const Arguments &arguments;
  const Task &task;
  int first;
};

template <typename Tensor, int Depth>
struct PlainWeights : Tile<kColumns, Tensor::kSecondStride == 1> {
  using Base = Tile<kColumns, Tensor::kSecondStride == 1>;

  INLINE void load(unsigned char *tile, int step) const {
    UNROLL for (int pass = 0; pass < Base::kPasses; ++pass) {
      const int line = Base::ownLine(pass), along = Base::ownAlong();
      const int k = step * kStep + (Base::kIsDeep ? along : line);
      const int column = task.firstColumn + (Base::kIsDeep ? line : along);
      const bool exists = (Depth % kStep == 0 || k < Depth) &&
                          (kAllColumns % kColumns == 0 || column < kAllColumns);
      Base::copy(tile, pass,
                 exists ? Tensor::at(arguments, task.expert, k, column)
                        : Tensor::at(arguments),
                 exists);
    }
  }

  const Arguments &arguments;
  const Task &task;
};

#if DECODES
// A thread decodes a run of 32 weights, whose codes it asked for a step before.
struct EncodedWeights : Tile<kColumns, !kIsReversed> {
  static constexpr int kRuns = kWidth < 64 ? 1 : 2;
  static constexpr i64 kStoredRows = kIsReversed ? kDepth : kAllColumns;
  static constexpr i64 kStoredColumns = kIsReversed ? kAllColumns : kDepth;

  INLINE EncodedWeights(const Arguments &arguments, const Task &task)
      : decoder(Rhs::at(arguments)), task(task) {
    fetch(0);
    __syncthreads();
  }

  INLINE void load(unsigned char *tile, int step) {
    if (kLines * kWidth < 32 * kThreads && along() >= kWidth)
      return;
    float weights[32];
    decoder.decode(codes, weights);
    const bool isDeeper = kDepth % kStep != 0 &&
                          step * kStep + (kIsDeep ? along() : line()) >= kDepth;
    UNROLL for (int i = 0; i < 32; i += 8) {
      const float *w = weights + i;
      const uint4 pack = {packPair<Element>(w[0], w[1]), packPair<Element>(w[2], w[3]),
                          packPair<Element>(w[4], w[5]), packPair<Element>(w[6], w[7])};
      *reinterpret_cast<uint4 *>(tile + offsetOf(line(), along() + i)) =
          isDeeper ? uint4{} : pack;
    }
    fetch(step + 1);
  }

private:
  // In this order, eight neighbouring threads store to different banks.
  static INLINE u32 line() { return threadIdx.x / kRuns % kLines; }
  static INLINE u32 along() {
    return (threadIdx.x / kRuns / kLines * kRuns + threadIdx.x % kRuns) * 32;
  }

  // Past the matrix it repeats the edge, which no result takes.
  INLINE void fetch(int step) {
    const u32 row = line() + (kIsDeep ? task.firstColumn : step * kStep);
    const u32 column = along() + (kIsDeep ? step * kStep : task.firstColumn);
    codes = decoder.fetch(task.expert * kStoredRows +
                              min(row, u32{kStoredRows - 1}),
                          min(column, u32{kStoredColumns - 32}));
  }

  const Decoder decoder;
  const Task &task;
  Decoder::Codes codes;
};
#endif
