// The kernels for a decay of each key feature. G then lies inside the sums over
// features, and cannot be split between their factors without overflow. So the
// pairs of a chunk are summed in float, with G as a running product.

struct alignas(16) Floats {
  float at[kChunk][kChunk + 4];
};

// The share that each token keeps of the features from `first` on.
INLINE void readKept(Floats &kept, const Chunk &chunk,
                     const Arguments &arguments, int first) {
  const int tokens = chunk.countTokens(arguments);
  UNROLL for (int skipped = 0; skipped < kChunk; skipped += 2) {
    const int token = skipped + threadIdx.x / kChunk;
    const int feature = threadIdx.x % kChunk;
    kept.at[token][feature] =
        token < tokens && first + feature < kKeySize
            ? expf(widen(chunk.at<Decay>(arguments, token)[first + feature]))
            : 1;
  }
}

struct AllPrepareMemory : PrepareMemory {
  Floats kept;
};

// Half of the threads take a feature forward through the chunk, and half back.
INLINE void storeDecayed(Prepared &prepared, const AllPrepareMemory &shared,
                         int first) {
  const int own = threadIdx.x % kChunk, feature = first + own;
  if (feature >= kKeyDepth)
    return;
  float decay = 1;
  const auto store = [&](Element *to, const auto &tile, int token) {
    narrow(to[token * kKeyDepth + feature],
           decay * widen(tile.at[token][feature]));
  };
  if (threadIdx.x < kChunk) {
#pragma unroll 4
    for (int token = 0; token < kChunk; ++token) {
      decay *= shared.kept.at[token][own];
      store(prepared.queries, shared.tiles.queries, token);
      store(prepared.keys, shared.tiles.keys, token);
    }
    prepared.stateDecays[feature] = decay;
  } else {
#pragma unroll 4
    for (int token = kChunk - 1; token >= 0; --token) {
      store(prepared.writers, shared.tiles.keys, token);
      decay *= shared.kept.at[token][own];
    }
  }
}

// Two threads share a column of P and of L.
INLINE void prepare(const Arguments &arguments) {
  const Chunk chunk = Chunk::ofBlock();
  AllPrepareMemory &shared = viewShared<AllPrepareMemory>();
  if (!loadChunk(shared, chunk, arguments))
    return;
  Prepared &prepared = chunk.prepared(arguments);
  const int column = threadIdx.x / 2, half = threadIdx.x % 2;
  float scores[kChunk] = {}, overlaps[kChunk] = {};
#pragma unroll 1
  for (int first = 0; first < kKeyDepth; first += kChunk) {
    readKept(shared.kept, chunk, arguments, first);
    __syncthreads();
    storeDecayed(prepared, shared, first);
#pragma unroll 1
    for (int own = half * 4; own < min(kChunk, kKeyDepth - first); own += 8) {
      float decayed[4] = {};
      UNROLL for (int row = 0; row < kChunk; ++row) {
        float query[4], key[4], kept[4];
        loadPack(query, &shared.tiles.queries.at[row][first + own]);
        loadPack(key, &shared.tiles.keys.at[row][first + own]);
        loadPack(kept, &shared.kept.at[row][own]);
        UNROLL for (int j = 0; j < 4; ++j) {
          decayed[j] *= kept[j];
          overlaps[row] += key[j] * decayed[j];
          decayed[j] = row == column ? key[j] : decayed[j];
          scores[row] += query[j] * decayed[j];
        }
      }
    }
    __syncthreads();
  }
  UNROLL for (int row = 0; row < kChunk; ++row) {
    const float score = reduceThreads<2>(scores[row], Sum());
    const float overlap = kIsDelta ? reduceThreads<2>(overlaps[row], Sum()) : 0;
    if (half == 0)
      narrow(prepared.scores[row * kChunk + column], kScale * score);
    else
      shared.system[row][column] = overlap;
  }
  if constexpr (kIsDelta)
    solveCorrections(prepared.corrections, shared);
}

struct AllGradientMemory : GradientMemory {
  Floats kept;
  // What each token adds to the gradients of the decays up to its own, and of
  // those after it.
  Floats upTo, after;
};

struct FeatureGradients : ChunkGradients {
  // Adds the terms of the pairs in which a token is the later one. Each earlier
  // token lies between it and the state, so the sums so far decay by Horner's rule.
  INLINE void addEarlier(const Floats &kept) {
#pragma unroll 1
    for (int other = 0; other < kChunk; ++other)
      UNROLL for (int n = 0; n < kChunk / 8; ++n)
        UNROLL for (int e = 0; e < 4; ++e) {
          const int token = rowOf(e), feature = columnOf(n, e);
          const float share = other <= token ? kept.at[other][feature] : 1;
          const float key = widen(shared.second.at[other][feature]);
          ofQueries.at[n][e] = share * ofQueries.at[n][e] +
                               widen(shared.scoreGradient.at[token][other]) * key;
          if constexpr (kIsDelta)
            ofReads.at[n][e] = share * ofReads.at[n][e] +
                               widen(shared.overlapGradient.at[token][other]) * key;
        }
  }

  // The same where it is the earlier one. The state's terms stay apart.
  INLINE Strip<kChunk> sumLater(const Floats &kept) {
    Strip<kChunk> ofPairs;
#pragma unroll 1
    for (int other = kChunk - 1; other >= 0; --other)
      UNROLL for (int n = 0; n < kChunk / 8; ++n)
        UNROLL for (int e = 0; e < 4; ++e) {
          const int token = rowOf(e), feature = columnOf(n, e);
          float &sum = ofPairs.at[n][e];
          sum += widen(shared.scoreGradient.at[other][token]) *
                 widen(shared.first.at[other][feature]);
          if constexpr (kIsDelta)
            sum += widen(shared.overlapGradient.at[other][token]) *
                   widen(shared.second.at[other][feature]);
          const float share = other > token ? kept.at[other][feature] : 1;
          sum *= share;
          ofWrites.at[n][e] *= share;
        }
    return ofPairs;
  }

  INLINE void differentiateFeatures(AllGradientMemory &all, int first) {
    const int own = threadIdx.x % kChunk;
    float toAll = 0;
    multiplyStates(first, [&] {
#pragma unroll 4
      for (int value = 0; value < kChunk; ++value)
        toAll += widen(shared.first.at[value][own]) *
                 widen(shared.second.at[value][own]);
    });
    readKept(all.kept, chunk, arguments, first);
    const float *rate = shared.decays.gates.rate;
    forEach(ofQueries, [&](float &element, int, int) { element *= kScale; });
    forEach(ofReads,
            [&](float &element, int token, int) { element *= -rate[token]; });
    forEach(ofWrites,
            [&](float &element, int token, int) { element *= rate[token]; });
    awaitTiles();
    addEarlier(all.kept);
    const Strip<kChunk> ofPairs = sumLater(all.kept);
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; ++e) {
        const int token = rowOf(e), feature = columnOf(n, e);
        const float key = widen(shared.second.at[token][feature]);
        all.upTo.at[token][feature] =
            widen(shared.first.at[token][feature]) * ofQueries.at[n][e] +
            key * (ofReads.at[n][e] - ofPairs.at[n][e]);
        all.after.at[token][feature] = key * ofWrites.at[n][e];
        ofWrites.at[n][e] += ofReads.at[n][e] + ofPairs.at[n][e];
      }
    store<QueryGradient>(ofQueries, shared.second, first);
    store<KeyGradient>(ofWrites, shared.first, first);
    __syncthreads();
    if (threadIdx.x < kChunk && first + own < kKeySize)
      differentiateDecays(all, first, toAll);
  }

  INLINE void differentiateDecays(AllGradientMemory &all, int first,
                                  float toAll) const {
    const int own = threadIdx.x;
    float sum = 0;
#pragma unroll 4
    for (int token = kChunk - 1; token >= 0; --token)
      all.upTo.at[token][own] = sum += all.upTo.at[token][own];
    sum = toAll * chunk.prepared(arguments).stateDecays[first + own];
#pragma unroll 1
    for (int token = 0; token < chunk.countTokens(arguments); ++token) {
      narrow(chunk.at<DecayGradient>(arguments, token)[first + own],
             all.kept.at[token][own] == 0 ? 0 : sum + all.upTo.at[token][own]);
      sum += all.after.at[token][own];
    }
  }
};

INLINE void gradients(const Arguments &arguments) {
  AllGradientMemory &shared = viewShared<AllGradientMemory>();
  FeatureGradients own{{arguments, Chunk::ofBlock(), shared}};
  if (own.chunk.countTokens(arguments) <= 0)
    return;
  own.differentiatePairs();
#pragma unroll 1
  for (int first = 0; first < kKeyDepth; first += kChunk)
    own.differentiateFeatures(shared, first);
}
