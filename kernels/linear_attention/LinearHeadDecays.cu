// The kernels for one decay a head, with which all pairs of a chunk are
// products.

INLINE void prepare(const Arguments &arguments) {
  const Chunk chunk = Chunk::ofBlock();
  PrepareMemory &shared = viewShared<PrepareMemory>();
  if (!loadChunk(shared, chunk, arguments))
    return;
  const auto &[queries, keys] = shared.tiles;
  const Decays &decays = shared.decays;
  Prepared &prepared = chunk.prepared(arguments);
  Strip<kChunk> scores;
  addProduct(scores, queries.plain(), keys.plain());
  forEach(scores, [&](float &score, int row, int column) {
    score *= kScale * decays.between(column, row);
  });
  storeStrip<kChunk>(prepared.scores, scores);

  if constexpr (kIsDelta) {
    Strip<kChunk> overlaps;
    addProduct(overlaps, keys.plain(), keys.plain());
    __syncthreads();
    forEach(overlaps, [&](float &overlap, int row, int column) {
      shared.system[row][column] =
          column < row ? overlap * decays.between(column, row) : 0;
    });
    solveCorrections(prepared.corrections, shared);
  }
}

// What each token adds to the gradients of the decays up to its own, and of
// those after it; and each warp to all of them.
struct DecaySums {
  float upTo[kChunk], after[kChunk], toAll[kThreads / 32];
};

struct HeadGradients : ChunkGradients {
  // Adds the dot product of each row with the tile's.
  static INLINE void addDots(float (&sums)[2], float sign,
                            const Strip<kChunk> &strip, const Square &tile) {
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; e += 2) {
        float pair[2];
        loadPack(pair, &tile.at[rowOf(e)][columnOf(n, e)]);
        sums[e / 2] +=
            sign * (pair[0] * strip.at[n][e] + pair[1] * strip.at[n][e + 1]);
      }
  }

  INLINE void differentiateFeatures(int first) {
    multiplyStates(first, [&] {
#pragma unroll 1
      for (u32 index = threadIdx.x * kPack; index < kChunk * kChunk;
           index += kThreads * kPack) {
        float own[kPack], gradient[kPack];
        loadPack(own, &shared.first.at[index / kChunk][index % kChunk]);
        loadPack(gradient, &shared.second.at[index / kChunk][index % kChunk]);
        UNROLL for (int j = 0; j < kPack; ++j) toAll += own[j] * gradient[j];
      }
    });
    const Square &queries = shared.first, &keys = shared.second;
    const Gates &gates = shared.decays.gates;
    forEach(ofQueries, [&](float &element, int token, int) {
      element *= kScale * gates.fromStart[token];
    });
    forEach(ofReads, [&](float &element, int token, int) {
      element *= kIsDelta ? -gates.fromStart[token] * gates.rate[token] : 1;
    });
    forEach(ofWrites, [&](float &element, int token, int) {
      element *= gates.toEnd[token] * gates.rate[token];
    });
    awaitTiles();

    // A pair of tokens adds to the decays up to the later one, and takes the
    // same from those up to the earlier. Both come from one rounded factor.
    addProduct(ofQueries, shared.scoreGradient.plain(), keys.transposed());
    addDots(upTo, 1, ofQueries, queries);
    store<QueryGradient>(ofQueries, keys, first);
    addDots(after, 1, ofWrites, keys);
    Strip<kChunk> ofPairs;
    addProduct(ofPairs, shared.scoreGradient.transposed(), queries.transposed());
    if constexpr (kIsDelta) {
      addProduct(ofPairs, shared.overlapGradient.transposed(),
                 keys.transposed());
      addProduct(ofReads, shared.overlapGradient.plain(), keys.transposed());
      addDots(upTo, 1, ofReads, keys);
    }
    addDots(upTo, -1, ofPairs, keys);
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; ++e)
        ofWrites.at[n][e] += ofPairs.at[n][e] + ofReads.at[n][e];
    store<KeyGradient>(ofWrites, queries, first);
  }

  INLINE void differentiateDecays(DecaySums &sums) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float early = reduceThreads<4>(upTo[half], Sum());
      const float late = reduceThreads<4>(after[half], Sum());
      if (lane() % 4 == 0) {
        sums.upTo[rowOf(2 * half)] = early;
        sums.after[rowOf(2 * half)] = late;
      }
    }
    const float ofWarp = reduceThreads<32>(toAll, Sum());
    if (lane() == 0)
      sums.toAll[threadIdx.x / 32] = ofWarp;
    __syncthreads();
    const int own = threadIdx.x;
    if (own >= chunk.countTokens(arguments))
      return;
    float sum = 0;
    UNROLL for (int warp = 0; warp < kThreads / 32; ++warp)
      sum += sums.toAll[warp];
    sum *= shared.decays.gates.fromStart[kChunk - 1];
#pragma unroll 8
    for (int token = 0; token < kChunk; ++token)
      sum += token < own ? sums.after[token] : sums.upTo[token];
    // A cut has no gradient, and gets none of the others' rounding.
    narrow(*chunk.at<DecayGradient>(arguments, own), shared.decays.cuts[own] == own ? 0 : sum);
  }

  float upTo[2] = {}, after[2] = {}, toAll = 0;
};

struct AllGradientMemory : GradientMemory {
  DecaySums sums;
};

INLINE void gradients(const Arguments &arguments) {
  AllGradientMemory &shared = viewShared<AllGradientMemory>();
  HeadGradients own{{arguments, Chunk::ofBlock(), shared}};
  if (own.chunk.countTokens(arguments) <= 0)
    return;
  own.differentiatePairs();
#pragma unroll 1
  for (int first = 0; first < kKeyDepth; first += kChunk)
    own.differentiateFeatures(first);
  own.differentiateDecays(shared.sums);
}

using AllPrepareMemory = PrepareMemory;
