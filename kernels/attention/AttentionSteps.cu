// What the tiled kernels share besides their products.

INLINE float twoToThe(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// For each step of positions within `reach` that `meets` takes: `load` its
// stage, a step ahead if there is room; `draw` the dropout mask; `share`
// through shared memory what waits in registers; and `compute`, which ends with
// products into `sums`. If `load` used what it loads, the block would wait for
// that. `start` runs while the first loads are on their way.
template <typename Meets, typename Start, typename Load, typename Draw,
          typename Share, typename Compute, typename... Sums>
INLINE void forEachStep(Head::Reach reach, Meets meets, Start start, Load load,
                        Draw draw, Share share, Compute compute,
                        Sums &...sums) {
  constexpr bool kLoadsAhead = kStages == 2 || kHoldsTiles;
  // The lanes ask about 32 steps at once.
  int base = reach.begin / kStep * kStep - 32 * kStep;
  u32 hits = 0;
  int listings;
  const auto findNext = [&](u32 stage) {
    while (hits == 0) {
      base += 32 * kStep;
      if (base >= reach.end)
        return reach.end;
      const int mine = base + lane() * kStep;
      listings = mine < reach.end ? meets(mine) : 0;
      hits = __ballot_sync(kWholeWarp, listings > 0);
    }
    const int first = base + (__ffs(hits) - 1) * kStep;
    hits &= hits - 1;
    if constexpr (kLoadsAhead)
      load(first, stage);
    return first;
  };
  int first = findNext(0);
  if (first < reach.end)
    draw(first);
  start();
  for (u32 stage = 0; first < reach.end; stage ^= kStages - 1) {
    if constexpr (kStages == 1)
      __syncthreads();
    if constexpr (!kLoadsAhead)
      load(first, stage);
    float biasOfStep = 0;
    if constexpr (kBlockSize > 0 && kListsWholeTiles)
      biasOfStep =
          __log2f(__shfl_sync(kWholeWarp, listings, u32(first) / kStep));
    share(first, stage, biasOfStep);
    publishTiles();
    __syncthreads();
    const int next = findNext(stage ^ (kStages - 1));
    compute(first, stage);
    if (next < reach.end)
      draw(next);
    awaitProducts(sums...);
    first = next;
  }
  // Every tile is free from here on.
  publishTiles();
  __syncthreads();
}

// A warp turns its rows and its slice around in a free tile, to store them 16
// bytes at a time.
template <typename Tensor, int Size, int Width>
INLINE void storeStrip(const Strip<Width> &strip,
                       Tile<kOwn, Width * kSlices> &tile,
                       const Arguments &arguments, const Row &to, int head,
                       int first, int positions) {
  // Read afresh, so that no register holds these addresses through the steps.
  u32 own;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(own));
  const u32 firstRow = own % kCrew / 32 * 16, lane = own % 32;
  const u32 firstColumn = own % kThreads / kCrew * Width;
  constexpr u32 kPacks = (Size < Width ? Size : Width) / 8;
  EACH_OF(8 * kPacks)
  if (e % 2 == 0)
    *reinterpret_cast<u32 *>(
        tile.packAt(firstRow + lane / 4 + e * 4, firstColumn + n * 8) +
        lane % 4 * 2) = packPair<Element>(strip.at[n][e], strip.at[n][e + 1]);
  __syncwarp();
  UNROLL for (u32 start = 0; start < 16 * kPacks; start += 32) {
    const u32 pack = start + lane;
    const int row = firstRow + pack / kPacks, column = firstColumn + pack % kPacks * 8;
    if (pack < 16 * kPacks && first + row < positions && (kSlices == 1 || column < Size))
      *reinterpret_cast<uint4 *>(to.at<Tensor>(arguments, first + row, head) + column) =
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
  template <typename Sums, typename Start, typename Compute>
  INLINE void forEach(const Head &head, int firstQuery,
                      Keeps<kOwn, kStep> &keeps, Sums &sums, Start start,
                      Compute compute) {
    const i64 randomKey = head.randomKey();
    Staged<kStep, kKeySize, kKeyDepth> nextKeys;
    Staged<kStep, kValueSize, kValueDepth> nextValues;
    Bias::Element nextBias;
    forEachStep(
        head.findReach<false>(firstQuery, kOwn),
        [&](int first) {
          return QueryOwner::takes(first) ? head.meets(firstQuery, kOwn, first, kStep) : 0;
        },
        start,
        [&](int first, u32 stage) {
          const int keyHead = head.head / kGroup;
          nextKeys.load<Key, kKeys>(keys[stage], head.arguments, head.row,
                                    keyHead, first);
          nextValues.load<Value, kKeys>(values[stage], head.arguments, head.row,
                                        keyHead, first);
          nextBias = loadBiasOfKey(head, first + threadIdx.x % kStep);
        },
        [&](int first) { keeps.draw(randomKey, firstQuery, first); },
        [&](int first, u32 stage, float biasOfStep) {
          nextKeys.store(keys[stage]);
          nextValues.store(values[stage]);
          if (threadIdx.x < kStep)
            biases[stage][threadIdx.x] =
                head.decodeBias(nextBias, first + threadIdx.x) * kLog2E +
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

  Tile<kStep, kKeyDepth> keys[kStages];
  Tile<kStep, kValueDepth> values[kStages];
  float biases[kStages][kStep];
};

// A query's log-sum as a power of two. It is infinite for a query that is past
// the end or sees no key, so that all its shares are zero.
INLINE float decodeLogSum(float loaded, const Row &row, int query) {
  return query >= row.queries() || loaded == -infinity() ? infinity()
                                                         : loaded * kLog2E;
}
