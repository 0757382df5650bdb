// What the three tiled kernels share besides their products.

INLINE float twoToThe(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The head and first position of this block. Tiles with the most partners go
// first, so that they do not finish alone: global tokens lie at the two ends.
// The others go head by head, whose partners then stay in the cache.
template <int Heads, int Positions, bool LastFirst>
struct Owner {
  static constexpr u32 kTiles = (Positions + kOwn - 1) / kOwn;
  static constexpr u32 kAllHeads = kBatch * Heads;
  static constexpr bool kIsSparse = kWindow > 0 || kBlockSize > 0;
  static constexpr u32 kUrgent = kCausal || kTiles <= 2 ? kTiles
                                 : kIsSparse            ? 2
                                                        : 0;
  static constexpr u32 kOthers = kTiles > kUrgent ? kTiles - kUrgent : 1;

  INLINE Owner() {
    const u32 later = blockIdx.x - kUrgent * kAllHeads;
    const bool isUrgent = blockIdx.x < kUrgent * kAllHeads;
    const u32 turn =
        isUrgent ? blockIdx.x / kAllHeads : kUrgent + later % kOthers;
    const u32 ofAll = isUrgent ? blockIdx.x % kAllHeads : later / kOthers;
    batch = ofAll / Heads;
    head = ofAll % Heads;
    first =
        kOwn * (LastFirst ? kTiles - 1 - turn : (turn + kTiles - 1) % kTiles);
  }

  int batch, head, first;
};

// For each step of positions that `meets` takes: `load` into registers, a step
// ahead; `draw` the dropout mask; `share` through shared memory; and `compute`,
// which ends with products into `sums`. If `load` used what it loads, the block
// would wait for that. `start` runs while the first loads are on their way.
template <int Positions, typename Meets, typename Start, typename Load,
          typename Draw, typename Share, typename Compute, typename... Sums>
INLINE void forEachStep(Meets meets, Start start, Load load, Draw draw,
                        Share share, Compute compute, Sums &...sums) {
  // The lanes ask about 32 steps at once.
  int base = -32 * kStep;
  u32 hits = 0;
  const auto loadNext = [&] {
    while (hits == 0) {
      base += 32 * kStep;
      if (base >= Positions)
        return Positions;
      const int mine = base + lane() * kStep;
      hits = __ballot_sync(kWholeWarp, mine < Positions && meets(mine));
    }
    const int first = base + (__ffs(hits) - 1) * kStep;
    hits &= hits - 1;
    load(first);
    return first;
  };
  int first = loadNext();
  if (first < Positions)
    draw(first);
  start();
  while (first < Positions) {
    __syncthreads();
    share(first);
    publishTiles();
    __syncthreads();
    const int next = loadNext();
    compute(first);
    if (next < Positions)
      draw(next);
    awaitProducts(sums...);
    first = next;
  }
}

// Scores are powers of two. What is added to them has a part for each key, one
// for each step, and where need be one for each pair.
INLINE Bias::Element loadBiasOfKey(const Head &head, int key) {
  return kBiasVariesByQuery ? Bias::Element{} : head.loadBias(0, key);
}

INLINE float biasOfStep(const Head &head, int firstQuery, int firstKey) {
  return kListsWholeTiles ? head.listingBias(firstQuery, firstKey) * kLog2E : 0;
}

template <bool OwnsKeys>
INLINE void addBiasOfPairs(Strip<kStep> &scores, const Head &head, int firstOwn,
                           int firstOther) {
  const auto forEachPair = [&](auto visit) {
    EACH_OF(kStep) {
      const int row = firstOwn + rowOf(e), column = firstOther + columnOf(n, e);
      visit(scores.at[n][e], OwnsKeys ? column : row, OwnsKeys ? row : column);
    }
  };
  forEachPair([&](float &score, int query, int key) {
    if constexpr (kBiasVariesByQuery)
      score += head.storedBias(query, key) * kLog2E;
    if constexpr (!kListsWholeTiles)
      score += head.listingBias(query, key) * kLog2E;
  });
  const int own = firstOwn + firstRowOfWarp();
  if (OwnsKeys
          ? Head::areAllNear(firstOther, firstOther + kStep - 1, own, own + 15)
          : Head::areAllNear(own, own + 15, firstOther, firstOther + kStep - 1))
    return;
  forEachPair([&](float &score, int query, int key) {
    score = Head::areNear(query, query, key, key) ? score : -infinity();
  });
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
        [&](int first) { return head.meets(firstQuery, kOwn, first, kStep); },
        start,
        [&](int first) {
          const int keyHead = head.head / kGroup;
          nextKeys.load<Key, kKeys>(head.arguments, head.batch, keyHead, first);
          nextValues.load<Value, kKeys>(head.arguments, head.batch, keyHead,
                                        first);
          nextBias = loadBiasOfKey(head, first + threadIdx.x % kStep);
        },
        [&](int first) { keeps.draw(randomKey, firstQuery, first); },
        [&](int first) {
          nextKeys.store(keys);
          nextValues.store(values);
          if (threadIdx.x < kStep)
            biases[threadIdx.x] =
                Head::decodeBias(nextBias, first + threadIdx.x) * kLog2E +
                biasOfStep(head, firstQuery, first);
        },
        compute, sums);
  }

  // Makes scores of the products of queries and keys.
  INLINE void score(Strip<kStep> &scores, const Head &head, int firstQuery,
                    int firstKey) const {
    EACH_OF(kStep) {
      scores.at[n][e] =
          scores.at[n][e] * (kScale * kLog2E) + biases[columnOf(n, e)];
    }
    addBiasOfPairs<false>(scores, head, firstQuery, firstKey);
  }

  Tile<kStep> keys, values;
  float biases[kStep];
};
