// A warp expands 64 columns, 8 rows at a time. The tensor cores compute the
// adapter's product transposed, and in an order of columns that leaves each
// thread 8 neighbours in each of two rows. A thread has 4 neighbours of the
// rank.

constexpr int kSteps = (kRank + 15) / 16;

// The left sides of the four products that cover the warp's columns.
INLINE void loadDown(u32 (&to)[4][4], const Arguments &arguments, int firstRank,
                     u32 column) {
  Pack<u32, 4> lines[4] = {};
  UNROLL for (int line = 0; line < 4; ++line)
    if (kRank % 16 == 0 || firstRank < kRank)
      lines[line] = *reinterpret_cast<const Pack<u32, 4> *>(
          Down::at(arguments, firstRank + line) + column);
  UNROLL for (int pair = 0; pair < 4; ++pair)
    UNROLL for (int i = 0; i < 4; ++i)
      to[pair][i] = __byte_perm(lines[i / 2 * 2].values[pair],
                                lines[i / 2 * 2 + 1].values[pair],
                                i % 2 ? 0x7632 : 0x5410);
}

INLINE void dequantize(const Arguments &arguments) {
  using Runs = encoded::RunDecoder<8>;
  using encoded::kColumns;
  const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const u32 wanted =
      blockIdx.x % u32{kBlocksAcross} * u32{2 * kThreads} + threadIdx.x / 4 * 8;
  const u32 column = min(wanted, u32{kColumns - 8});
  const u32 firstRow = blockIdx.x / u32{kBlocksAcross} * kChunks * 8;
  const auto clamp = [](u32 row) {
    return kRows % (8 * kChunks) == 0 ? row : min(row, u32{kRows - 1});
  };

  const Runs decoder(Stored::at(arguments));
  Runs::Codes codes[kChunks][2];
  EACH_CHUNK UNROLL for (int half = 0; half < 2; ++half)
    codes[k][half] = decoder.fetch(clamp(firstRow + 8 * k + 2 * member + half), column);
  u32 down[kSteps][4][4];
  uint2 up[kChunks][kSteps] = {};
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const int firstRank = 16 * step + 4 * member;
    loadDown(down[step], arguments, firstRank, column);
    EACH_CHUNK if (kRank % 16 == 0 || firstRank < kRank)
      up[k][step] = *reinterpret_cast<const uint2 *>(
          Up::at(arguments, clamp(firstRow + 8 * k + group)) + firstRank);
  }
  __syncthreads();

  EACH_CHUNK {
    float sums[4][4] = {};
    UNROLL for (int step = 0; step < kSteps; ++step)
      UNROLL for (int pair = 0; pair < 4; ++pair)
        multiplyAdd<kIsBf16, 16>(sums[pair], down[step][pair], up[k][step].x,
                                 up[k][step].y);
    UNROLL for (int half = 0; half < 2; ++half) {
      float weights[8];
      decoder.decode(codes[k][half], weights);
      UNROLL for (int j = 0; j < 8; ++j)
        weights[j] += kScale * sums[j / 2][j % 2 * 2 + half];
      if (const u32 row = firstRow + 8 * k + 2 * member + half;
          row == clamp(row) && wanted == column)
        storePack(Result::at(arguments, row) + column, weights);
    }
  }
}
