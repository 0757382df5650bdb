constexpr int kRun = 16;
using RunCodes = Pack<u32, kRun / 4>;

INLINE u32 encodeFour(float factor, const float *values) {
  return encodePair(values[2] * factor, values[3] * factor) << 16 |
         encodePair(values[0] * factor, values[1] * factor);
}

template <int Count>
INLINE void roundToBf16(float (&values)[Count]) {
  UNROLL for (int j = 0; j < Count; j += 2) {
    const u32 pair = packBf16(values[j], values[j + 1]);
    values[j] = __uint_as_float(pair << 16);
    values[j + 1] = __uint_as_float(pair & 0xFFFF0000);
  }
}

// Gives runs of the weight, as the values that bf16 has for them. All threads
// of a block make one, and synchronize before they read.
#if IS_ENCODED
struct Reader {
  using Runs = encoded::RunDecoder<kRun>;
  using Fetched = Runs::Codes;

  INLINE explicit Reader(const Arguments &arguments)
      : runs(Stored::at(arguments)) {}
  INLINE Fetched fetch(u64 row, u32 column) const {
    return runs.fetch(row, column);
  }
  INLINE void read(const Fetched &codes, float (&values)[kRun]) const {
    runs.decode(codes, values);
    roundToBf16(values);
  }

  Runs runs;
};
#else
struct Reader {
  using Fetched = Pack<bf16, kRun>;

  INLINE explicit Reader(const Arguments &arguments)
      : first(Stored::at(arguments)) {}
  INLINE Fetched fetch(u64 row, u32 column) const {
    return *reinterpret_cast<const Fetched *>(first + row * kRowStride + column);
  }
  INLINE void read(const Fetched &pack, float (&values)[kRun]) const {
    UNROLL for (int j = 0; j < kRun; ++j) values[j] = widen(pack.values[j]);
  }

  const bf16 *first;
};
#endif

#if IS_NF4
// A block of NF4 has only 16 values. Its four threads encode four each, and
// then choose among the bytes.
INLINE RunCodes encodeByTable(const Reader::Fetched &run, float factor) {
  float values[4];
  UNROLL for (int j = 0; j < 4; ++j)
    values[j] = __fmul_rn(encoded::getBook()[threadIdx.x % 4 * 4 + j],
                          Reader::Runs::scaleOf(run));
  roundToBf16(values);
  const u32 own = encodeFour(factor, values);
  u32 table[4];
  UNROLL for (int j = 0; j < 4; ++j) table[j] = __shfl_sync(~0u, own, j, 4);
  RunCodes codes;
  UNROLL for (int j = 0; j < kRun / 4; ++j) {
    // A byte's first weight is in its high half.
    const u32 word = run.words.values[j / 2];
    const u32 ordered = word >> 4 & 0x0F0F0F0F | word << 4 & 0xF0F0F0F0;
    const u32 low = (ordered & 0x77777777) >> j % 2 * 16;
    const u32 halves = (ordered >> 1 & 0x44444444 | 0x32103210) >> j % 2 * 16;
    codes.values[j] = __byte_perm(__byte_perm(table[0], table[1], low),
                                  __byte_perm(table[2], table[3], low), halves);
  }
  return codes;
}
#endif

INLINE RunCodes encodeRun(const Reader &reader, const Reader::Fetched &run,
                          float factor) {
#if IS_NF4
  if constexpr (kColumns % (4 * kRun) == 0)
    return encodeByTable(run, factor);
#endif
  float values[kRun];
  reader.read(run, values);
  RunCodes codes;
  UNROLL for (int j = 0; j < kRun / 4; ++j)
    codes.values[j] = encodeFour(factor, values + 4 * j);
  return codes;
}

// A thread asks for several runs before it needs the first.
INLINE void findPeaks(const Arguments &arguments) {
  constexpr u64 kRuns = u64{kRows} * kColumns / kPeakStep;
  constexpr u32 kAll = kThreads * kThreads;
  constexpr int kAtOnce = IS_NF4 ? 8 : 4;
  const Reader reader(arguments);
  __syncthreads();
  float largest = 0;
  for (u64 first = globalThread(); first < kRuns; first += kAtOnce * kAll) {
    Reader::Fetched runs[kAtOnce];
    UNROLL for (int k = 0; k < kAtOnce; ++k) {
      const u64 at = min(first + k * kAll, kRuns - 1) * kPeakStep;
      runs[k] = reader.fetch(at / kColumns, at % kColumns);
    }
    UNROLL for (int k = 0; k < kAtOnce; ++k) {
#if IS_NF4
      // A block's scale is the size of its largest weight.
      const float values[] = {roundTo<bf16>(Reader::Runs::scaleOf(runs[k]))};
#else
      float values[kRun];
      reader.read(runs[k], values);
#endif
      UNROLL for (const float value : values)
        largest = Max()(largest, fabsf(value));
    }
  }
  largest = reduceThreads<kThreads>(largest, Max());
  if (threadIdx.x == 0)
    reinterpret_cast<float *>(Workspace::at(arguments))[blockIdx.x] = largest;
}

// A block takes a square tile, and each thread a run of four of its rows.
INLINE void roundWeight(const Arguments &arguments) {
  constexpr int kAcross = kTile / kRun;
  constexpr u32 kTilesAcross = (kColumns + kTile - 1) / kTile;
  const u64 top = u64{blockIdx.x / kTilesAcross} * kTile;
  const u32 left = blockIdx.x % kTilesAcross * kTile;
  const u32 across = threadIdx.x % kAcross;
  const u32 down = threadIdx.x / kAcross;
  const u64 row = top + 4 * down;
  const u32 column = left + kRun * across;
  const bool isInside = row < kRows && column < kColumns;

  const Reader reader(arguments);
  Reader::Fetched runs[4];
  UNROLL for (int k = 0; k < 4; ++k)
    runs[k] = reader.fetch(isInside ? row + k : 0, isInside ? column : 0);
  // This also synchronizes the block.
  const float scale = chooseScale(reduceThreads<kThreads>(
      reinterpret_cast<const float *>(Workspace::at(arguments))[threadIdx.x],
      Max()));
  if (globalThread() == 0)
    *Scale::at(arguments) = scale;
  const float inverse = __frcp_rn(scale);

  unsigned char *codes = Codes::at(arguments);
  RunCodes lines[4];
  UNROLL for (int k = 0; k < 4; ++k) {
    lines[k] = encodeRun(reader, runs[k], inverse);
    if (!kIsTransposed && isInside)
      *reinterpret_cast<RunCodes *>(codes + (row + k) * kColumns + column) =
          lines[k];
  }
  if constexpr (kIsTransposed) {
    // By column. The words of each are shuffled, so that no two lanes share a bank.
    __shared__ __align__(16) u32 tile[kTile][kTile / 4];
    UNROLL for (int j = 0; j < kRun; ++j) {
      const auto join = [&](int k) {
        return __byte_perm(lines[k].values[j / 4], lines[k + 1].values[j / 4],
                           j % 4 < 2 ? 0x5140 : 0x7362);
      };
      tile[kRun * across + j][down ^ 4 * across] =
          __byte_perm(join(0), join(2), j % 2 ? 0x7632 : 0x5410);
    }
    __syncthreads();
    UNROLL for (u32 own = 0; own < kTile; own += kThreads / kAcross) {
      const u32 line = own + down;
      if (left + line < kColumns && top + kRun * across < kRows)
        *reinterpret_cast<uint4 *>(codes + (left + line) * kRows + top +
                                   kRun * across) =
            *reinterpret_cast<const uint4 *>(
                &tile[line][4 * (across ^ line / kRun)]);
    }
  }
}
