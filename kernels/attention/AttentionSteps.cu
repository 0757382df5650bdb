// What the three tiled kernels share besides their products.

INLINE float twoToThe(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// For each step of positions that `meets` takes: `load` its stage, a step
// ahead; `draw` the dropout mask; `share` through shared memory what waits in
// registers; and `compute`, which ends with products into `sums`. If `load`
// used what it loads, the block would wait for that. `start` runs while the
// first loads are on their way.
template <int Positions, typename Meets, typename Start, typename Load,
          typename Draw, typename Share, typename Compute, typename... Sums>
INLINE void forEachStep(Meets meets, Start start, Load load, Draw draw,
                        Share share, Compute compute, Sums &...sums) {
  // The lanes ask about 32 steps at once.
  int base = -32 * kStep;
  u32 hits = 0;
  int listings;
  const auto loadNext = [&](u32 stage) {
    while (hits == 0) {
      base += 32 * kStep;
      if (base >= Positions)
        return Positions;
      const int mine = base + lane() * kStep;
      listings = mine < Positions ? meets(mine) : 0;
      hits = __ballot_sync(kWholeWarp, listings > 0);
    }
    const int first = base + (__ffs(hits) - 1) * kStep;
    hits &= hits - 1;
    load(first, stage);
    return first;
  };
  int first = loadNext(0);
  if (first < Positions)
    draw(first);
  start();
  for (u32 stage = 0; first < Positions; stage ^= kStages - 1) {
    if constexpr (kStages == 1)
      __syncthreads();
    float biasOfStep = 0;
    if constexpr (kBlockSize > 0 && kListsWholeTiles)
      biasOfStep =
          __log2f(__shfl_sync(kWholeWarp, listings, u32(first) / kStep));
    share(first, stage, biasOfStep);
    publishTiles();
    __syncthreads();
    const int next = loadNext(stage ^ (kStages - 1));
    compute(first, stage);
    if (next < Positions)
      draw(next);
    awaitProducts(sums...);
    first = next;
  }
  // Every tile is free from here on.
  publishTiles();
  __syncthreads();
}

// A warp turns its rows around in a free tile, to store them 16 bytes at a
// time.
template <typename Tensor, int Positions>
INLINE void storeStrip(const Strip<kDepth> &strip, Tile<kOwn> &tile,
                       const Arguments &arguments, int batch, int head,
                       int first) {
  // Read afresh, so that no register holds these addresses through the steps.
  u32 own;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(own));
  const u32 firstRow = own % kThreads / 32 * 16, lane = own % 32;
  EACH_OF(kKeySize)
  if (e % 2 == 0)
    *reinterpret_cast<u32 *>(tile.packAt(firstRow + lane / 4 + e * 4, n * 8) +
                             lane % 4 * 2) =
        packPair(strip.at[n][e], strip.at[n][e + 1]);
  __syncwarp();
  constexpr u32 kPacks = kKeySize / 8;
  UNROLL for (u32 start = 0; start < 16 * kPacks; start += 32) {
    const u32 pack = start + lane;
    const int row = firstRow + pack / kPacks, column = pack % kPacks * 8;
    if (pack < 16 * kPacks && first + row < Positions)
      *reinterpret_cast<uint4 *>(Tensor::at(arguments, batch, first + row, head) + column) =
          *reinterpret_cast<const uint4 *>(tile.packAt(row, column));
  }
}

// Scores are powers of two. What is added to them has a part for each key, one
// for each step, and where need be one for each pair.
INLINE Bias::Element loadBiasOfKey(const Head &head, int key) {
  return kBiasVariesByQuery ? Bias::Element{} : head.loadBias(0, key);
}

template <bool OwnsKeys>
INLINE void addBiasOfPairs(Strip<kStep> &scores, const Head &head, int firstOwn,
                           int firstOther) {
  EACH_OF(kStep) {
    const int row = firstOwn + rowOf(e), column = firstOther + columnOf(n, e);
    const int query = OwnsKeys ? column : row, key = OwnsKeys ? row : column;
    if constexpr (kBiasVariesByQuery)
      scores.at[n][e] += head.storedBias(query, key) * kLog2E;
    if constexpr (!kListsWholeTiles)
      scores.at[n][e] += head.listingBias(query, key) * kLog2E;
  }
  const int own = firstOwn + firstRowOfWarp();
  if (OwnsKeys
          ? Head::areAllNear(firstOther, firstOther + kStep - 1, own, own + 15)
          : Head::areAllNear(own, own + 15, firstOther, firstOther + kStep - 1))
    return;
  UNROLL for (int row = 0; row < 2; ++row) {
    const u64 near = Head::findNear<OwnsKeys>(firstOwn + rowOf(2 * row),
                                              firstOther + columnOf(0, 0));
    EACH_OF(kStep)
      if (e / 2 == row && !(near >> (n * 8 + e % 2) & 1))
        scores.at[n][e] = -infinity();
  }
}

// The steps of a block that owns queries.
struct KeySteps {
  // `compute` ends with a product into `sums`.
  template <typename Start, typename Compute>
  INLINE void forEach(const Head &head, int firstQuery,
                      Keeps<kOwn, kStep> &keeps, Strip<kDepth> &sums,
                      Start start, Compute compute) {
    const i64 randomKey = head.randomKey();
    Staged<kStep> nextKeys, nextValues;
    Bias::Element nextBias;
    forEachStep<kKeys>(
        [&](int first) {
          return QueryOwner::takes(first) ? head.meets(firstQuery, kOwn, first, kStep) : 0;
        },
        start,
        [&](int first, u32 stage) {
          const int keyHead = head.head / kGroup;
          nextKeys.load<Key, kKeys>(keys[stage], head.arguments, head.batch,
                                    keyHead, first);
          nextValues.load<Value, kKeys>(values[stage], head.arguments,
                                        head.batch, keyHead, first);
          nextBias = loadBiasOfKey(head, first + threadIdx.x % kStep);
        },
        [&](int first) { keeps.draw(randomKey, firstQuery, first); },
        [&](int first, u32 stage, float biasOfStep) {
          nextKeys.store(keys[stage]);
          nextValues.store(values[stage]);
          if (threadIdx.x < kStep)
            biases[stage][threadIdx.x] =
                Head::decodeBias(nextBias, first + threadIdx.x) * kLog2E +
                biasOfStep;
        },
        compute, sums);
  }

  // Makes scores of the products of queries and keys.
  INLINE void score(Strip<kStep> &scores, const Head &head, int firstQuery,
                    int firstKey, u32 stage) const {
    EACH_OF(kStep) {
      scores.at[n][e] =
          scores.at[n][e] * (kScale * kLog2E) + biases[stage][columnOf(n, e)];
    }
    addBiasOfPairs<false>(scores, head, firstQuery, firstKey);
  }

  Tile<kStep> keys[kStages], values[kStages];
  float biases[kStages][kStep];
};
