// The gradients of a chunk's queries, keys, decays and rates, from what the
// sweeps saved. With Z for the gradient of rate * D, and dS for that of the
// state which leaves the chunk:
//
//   M = scale * G . dO (rate * D)'       of Q K', on and below the diagonal
//   N = -G . (rate * Z) (rate * D)'      of K K', below it
//   dQ = scale * fromStart * dO S' + M K
//   dK = -fromStart * rate * Z S' + N K                  as keys read the state
//        + toEnd * rate * D dS' + M' Q + N' K            as they write it
//
// All strips here have a token for each row, and take kChunk features at a
// time.

struct GradientMemory {
  Square outputGradient, errors, errorGradient;
  // The two states, and then the queries and the keys.
  Square first, second;
  Square scoreGradient, overlapGradient;
  Decays decays;
  // What each token adds to the gradients of the decays up to its own, and of
  // those after it; and each warp to all of them.
  float upTo[kChunk], after[kChunk], toAll[kThreads / 32];
};

struct ChunkGradients {
  INLINE void run() {
    shared.decays.read(chunk, arguments);
    differentiatePairs();
#pragma unroll 1
    for (int first = 0; first < kKeyDepth; first += kChunk)
      differentiateFeatures(first);
    differentiateDecays();
  }

  INLINE void loadValues(int first) const {
    const Saved &saved = savedOf(chunk, arguments);
    chunk.load<OutputGradient, kIsOutputGradientAligned, kHeads, kValueSize>(
        shared.outputGradient, arguments, first);
    shared.errors.load<kChunk>(saved.errors + first * kChunk);
    shared.errorGradient.load<kChunk>(saved.errorGradient + first * kChunk);
  }

  INLINE void differentiatePairs() const {
    Strip<kChunk> scores, overlaps;
#pragma unroll 1
    for (int first = 0; first < kValueDepth; first += kChunk) {
      __syncthreads();
      loadValues(first);
      awaitTiles();
      const auto errors = shared.errors.transposed();
      addProduct(scores, shared.outputGradient.plain(), errors);
      addProduct(overlaps, shared.errorGradient.transposed(), errors);
    }
    const Decays &decays = shared.decays;
    const float *rate = decays.gates.rate;
    forEach(scores, [&](float &score, int row, int column) {
      score *= kScale * decays.between(column, row) * rate[column];
    });
    storeStrip<Square::kStride>(shared.scoreGradient.at[0], scores);
    float diagonal[2] = {};
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; ++e)
        diagonal[e / 2] += rowOf(e) == columnOf(n, e) ? overlaps.at[n][e] : 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = reduceThreads<4>(diagonal[half], Sum());
      if (lane() % 4 == 0 && rowOf(2 * half) < chunk.countTokens(arguments))
        *chunk.at<RateGradient>(arguments, rowOf(2 * half)) = sum;
    }
    if constexpr (kIsDelta) {
      forEach(overlaps, [&](float &overlap, int row, int column) {
        overlap *= column < row
                       ? -decays.between(column, row) * rate[row] * rate[column]
                       : 0;
      });
      storeStrip<Square::kStride>(shared.overlapGradient.at[0], overlaps);
    }
  }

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

  template <typename Tensor>
  INLINE void store(Strip<kChunk> &strip, int first) const {
    const int tokens = chunk.countTokens(arguments);
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; e += 2) {
        const int feature = first + columnOf(n, e);
        Element *to = chunk.at<Tensor>(arguments, rowOf(e)) + feature;
        const float pair[2] = {strip.at[n][e], strip.at[n][e + 1]};
        if (rowOf(e) >= tokens || feature >= kKeySize)
          continue;
        if constexpr (kKeySize % 2 == 0) {
          storePack(to, pair);
        } else {
          narrow(to[0], pair[0]);
          if (feature + 1 < kKeySize)
            narrow(to[1], pair[1]);
        }
      }
  }

  INLINE void differentiateFeatures(int first) {
    const Saved &saved = savedOf(chunk, arguments);
    Strip<kChunk> ofQueries, ofReads, ofWrites;
#pragma unroll 1
    for (int value = 0; value < kValueDepth; value += kChunk) {
      const int corner = value * kKeyDepth + first;
      __syncthreads();
      if (kValueDepth > kChunk)
        loadValues(value);
      shared.first.load<kKeyDepth>(saved.state + corner, kChunk,
                                   kKeyDepth - first);
      shared.second.load<kKeyDepth>(saved.stateGradient + corner, kChunk,
                                    kKeyDepth - first);
      awaitTiles();
      const auto state = shared.first.transposed();
      addProduct(ofQueries, shared.outputGradient.plain(), state);
      if constexpr (kIsDelta)
        addProduct(ofReads, shared.errorGradient.transposed(), state);
      addProduct(ofWrites, shared.errors.transposed(),
                 shared.second.transposed());
#pragma unroll 1
      for (u32 index = threadIdx.x * kPack; index < kChunk * kChunk;
           index += kThreads * kPack) {
        float own[kPack], gradient[kPack];
        loadPack(own, &shared.first.at[index / kChunk][index % kChunk]);
        loadPack(gradient, &shared.second.at[index / kChunk][index % kChunk]);
        UNROLL for (int j = 0; j < kPack; ++j) toAll += own[j] * gradient[j];
      }
    }
    Square &queries = shared.first, &keys = shared.second;
    __syncthreads();
    chunk.loadQueries(queries, arguments, first);
    chunk.loadKeys(keys, arguments, first);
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
    store<QueryGradient>(ofQueries, first);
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
    store<KeyGradient>(ofWrites, first);
  }

  INLINE void differentiateDecays() const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float early = reduceThreads<4>(upTo[half], Sum());
      const float late = reduceThreads<4>(after[half], Sum());
      if (lane() % 4 == 0) {
        shared.upTo[rowOf(2 * half)] = early;
        shared.after[rowOf(2 * half)] = late;
      }
    }
    const float ofWarp = reduceThreads<32>(toAll, Sum());
    if (lane() == 0)
      shared.toAll[threadIdx.x / 32] = ofWarp;
    __syncthreads();
    const int own = threadIdx.x;
    if (own >= chunk.countTokens(arguments))
      return;
    float sum = 0;
    UNROLL for (int warp = 0; warp < kThreads / 32; ++warp)
      sum += shared.toAll[warp];
    sum *= shared.decays.gates.fromStart[kChunk - 1];
#pragma unroll 8
    for (int token = 0; token < kChunk; ++token)
      sum += token < own ? shared.after[token] : shared.upTo[token];
    // A cut has no gradient, and gets none of the others' rounding.
    *chunk.at<DecayGradient>(arguments, own) =
        shared.decays.cuts[own] == own ? 0 : sum;
  }

  const Arguments &arguments;
  Chunk chunk;
  GradientMemory &shared;
  float upTo[2] = {}, after[2] = {}, toAll = 0;
};

INLINE void gradients(const Arguments &arguments) {
  const Chunk chunk = Chunk::ofBlock();
  if (chunk.countTokens(arguments) > 0)
    ChunkGradients{arguments, chunk, viewShared<GradientMemory>()}.run();
}
