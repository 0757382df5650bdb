// A warp keeps 64 columns, and goes down its band of rows. What a thread loads
// is already an operand for the tensor cores, with the columns in another
// order: word w of half h has the columns 32 h + 8 member + 2 w, and the next.

constexpr int kWarps = kThreads / 32;
constexpr int kEights = kRank / 8;
// The tiles of 16 rows in a step.
constexpr int kChunks = kRank > 16 ? 1 : 2;
#ifdef SPILLS_FAIL
constexpr int kResidentBlocks = kRank > 16 ? 1 : 2;
#else
constexpr int kResidentBlocks = 1;
#endif

INLINE float *findRowParts(const Arguments &arguments, u32 strip) {
  return reinterpret_cast<float *>(Workspace::at(arguments)) +
         u64{strip} * kRows * kRank;
}
INLINE float *findColumnParts(const Arguments &arguments, u32 band) {
  return findRowParts(arguments, kStrips) + u64{band} * kColumns * kRank;
}

// Of a matrix of 8 by 8 that the warp holds.
INLINE u32 transpose(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Rows and columns past the last are zero.
struct Step {
  INLINE void load(const Arguments &arguments, int first, int end, int column) {
    EACH_CHUNK
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int row = first + 16 * k + 8 * lower + threadIdx.x % 32 / 4;
      UNROLL for (int half = 0; half < 2; ++half) {
        wide[k][lower][half] = {};
        if (row < end && (kColumns % (2 * kThreads) == 0 || column + 32 * half < kColumns))
          wide[k][lower][half] = *reinterpret_cast<const Pack<u32, 4> *>(
              Matrix::at(arguments, row) + column + 32 * half);
      }
      const u32 *pairs = reinterpret_cast<const u32 *>(ByRow::at(arguments, row));
      UNROLL for (int n = 0; n < kEights; ++n)
        thin[k][lower][n] = row < end ? pairs[4 * n + threadIdx.x % 4] : 0;
    }
  }

  Pack<u32, 4> wide[kChunks][2][2];
  u32 thin[kChunks][2][kEights];
};

INLINE void multiply(const Arguments &arguments) {
  const int lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  const int strip = blockIdx.x % u32{kStrips}, band = blockIdx.x / u32{kStrips};
  const int left = strip * 2 * kThreads + threadIdx.x / 32 * 64;
  const int rows = shorten(arguments, kRows);
  const int height = ((rows + kBands - 1) / kBands + 31) / 32 * 32;
  const int begin = band * height, end = min(rows, begin + height);

  Step step;
  step.load(arguments, begin, end, left + 8 * member);
  u32 factor[kEights][2][4] = {};
  UNROLL for (int n = 0; n < kEights; ++n)
    UNROLL for (int j = 0; j < 16; ++j)
      if (const int column = left + j / 8 * 32 + 8 * member + j % 8;
          kColumns % (2 * kThreads) == 0 || column < kColumns)
        factor[n][j / 8][j % 8 / 2] |=
            u32{ByColumn::at(arguments, column, 8 * n + group)->bits} << j % 2 * 16;

  // There are two in turn, since one warp may write while another still reads.
  __shared__ __align__(16) float ofWarps[2][kWarps][kChunks * kEights * 32][4];
  float forColumns[4][kEights][4] = {};
  u32 turn = 0;
  for (int first = begin; first < end; first += 16 * kChunks, turn ^= 1) {
    EACH_CHUNK {
      float forRows[kEights][4] = {};
      u32 byRow[kEights][2];
      UNROLL for (int n = 0; n < kEights; ++n)
        UNROLL for (int lower = 0; lower < 2; ++lower)
          byRow[n][lower] = transpose(step.thin[k][lower][n]);
      UNROLL for (int part = 0; part < 4; ++part) {
        const int half = part / 2, word = part % 2 * 2;
        const u32 *upper = step.wide[k][0][half].values + word;
        const u32 *lower = step.wide[k][1][half].values + word;
        const u32 tile[4] = {upper[0], lower[0], upper[1], lower[1]};
        const u32 flipped[4] = {transpose(upper[0]), transpose(upper[1]),
                                transpose(lower[0]), transpose(lower[1])};
        UNROLL for (int n = 0; n < kEights; ++n) {
          multiplyAdd<kIsBf16, 16>(forRows[n], tile, factor[n][half][word],
                                   factor[n][half][word + 1]);
          multiplyAdd<kIsBf16, 16>(forColumns[part][n], flipped, byRow[n][0], byRow[n][1]);
        }
      }
      UNROLL for (int n = 0; n < kEights; ++n)
        storePack(ofWarps[turn][threadIdx.x / 32][(k * kEights + n) * 32 + lane], forRows[n]);
    }
    step.load(arguments, first + 16 * kChunks, end, left + 8 * member);
    __syncthreads();
    // Two threads share what one held: a pair in its upper row, and one in its lower.
    if (const int held = threadIdx.x / 2, lower = threadIdx.x % 2;
        held < kChunks * kEights * 32) {
      float sums[2] = {};
      UNROLL for (int warp = 0; warp < kWarps; ++warp) {
        float terms[2];
        loadPack(terms, ofWarps[turn][warp][held] + 2 * lower);
        sums[0] += terms[0], sums[1] += terms[1];
      }
      const int row = first + held / 32 / kEights * 16 + 8 * lower + held % 32 / 4;
      if (row < end)
        storePack(findRowParts(arguments, strip) + row * kRank +
                      held / 32 % kEights * 8 + held % 4 * 2, sums);
    }
  }

  UNROLL for (int word = 0; word < 8; ++word) {
    const int column = left + word / 4 * 32 + group / 2 * 8 + word % 4 * 2 + group % 2;
    UNROLL for (int n = 0; n < kEights; ++n) {
      const float *pair = forColumns[word / 2][n] + word % 2 * 2;
      const float sums[2] = {pair[0], pair[1]};
      if (column < kColumns)
        storePack(findColumnParts(arguments, band) + column * kRank + 8 * n + 2 * member, sums);
    }
  }
}

template <int Parts>
INLINE float addUp(const float *first, u64 stride) {
  float sum = 0;
#pragma unroll 16
  for (int part = 0; part < Parts; ++part)
    sum += first[part * stride];
  return sum;
}

INLINE void addParts(const Arguments &arguments) {
  const u32 at = globalThread();
  if (at < kColumns * kRank)
    narrow(ForColumns::at(arguments)[kIsTransposed ? at % kRank * kColumns + at / kRank : at],
           addUp<kBands>(findColumnParts(arguments, 0) + at, kColumns * kRank));
  else if (const u32 own = at - kColumns * kRank; own < shorten(arguments, kRows) * kRank)
    narrow(ForRows::at(arguments)[own],
           addUp<kStrips>(findRowParts(arguments, 0) + own, kRows * kRank));
}
