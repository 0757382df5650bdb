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
  // M's diagonal meets no decay. Within M, it would leave its rounding error in
  // their gradients, which may be far smaller.
  float diagonal[kChunk];
};

// A block waits for each tile that it loads, which a third block on an H100's
// multiprocessor helps to hide. Its registers barely suffice for that.
#ifdef SPILLS_FAIL
constexpr int kResidentBlocks = PLANNED_ARCH == 900 && kChunk == 64 ? 3 : 1;
#else
constexpr int kResidentBlocks = 1;
#endif

struct ChunkGradients {
  INLINE void loadValues(int first) const {
    const Saved &saved = savedOf(chunk, arguments);
    chunk.load<OutputGradient, kIsOutputGradientAligned, kHeads, kValueSize>(
        shared.outputGradient, arguments, first);
    shared.errors.load<kChunk>(saved.errors + first * kChunk);
    shared.errorGradient.load<kChunk>(saved.errorGradient + first * kChunk);
  }

  INLINE void differentiatePairs() const {
    shared.decays.read(chunk, arguments);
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
      if (row == column)
        shared.diagonal[row] = score;
      score = row == column ? 0 : score;
    });
    storeStrip<Square::kStride>(shared.scoreGradient.at[0], scores);
    float diagonal[2] = {};
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; ++e)
        diagonal[e / 2] += rowOf(e) == columnOf(n, e) ? overlaps.at[n][e] : 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = reduceThreads<4>(diagonal[half], Sum());
      if (lane() % 4 == 0 && rowOf(2 * half) < chunk.countTokens(arguments))
        narrow(*chunk.at<RateGradient>(arguments, rowOf(2 * half)), sum);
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

  // With the term of M's diagonal, whose other factor is in `tile`.
  template <typename Tensor>
  INLINE void store(Strip<kChunk> &strip, const Square &tile, int first) const {
    const int tokens = chunk.countTokens(arguments);
    UNROLL for (int n = 0; n < kChunk / 8; ++n)
      UNROLL for (int e = 0; e < 4; e += 2) {
        const int feature = first + columnOf(n, e);
        Element *to = chunk.at<Tensor>(arguments, rowOf(e)) + feature;
        float pair[2];
        loadPack(pair, &tile.at[rowOf(e)][columnOf(n, e)]);
        UNROLL for (int j = 0; j < 2; ++j)
          pair[j] = strip.at[n][e + j] + shared.diagonal[rowOf(e)] * pair[j];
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

  // For the features from `first` on. It calls `visit` while each part of the two
  // states is in shared memory, and then starts to load the queries and the keys.
  template <typename Visit>
  INLINE void multiplyStates(int first, Visit visit) {
    const Saved &saved = savedOf(chunk, arguments);
    ofQueries = ofReads = ofWrites = {};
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
 visit();
 }
    __syncthreads();
    chunk.loadQueries(shared.first, arguments, first);
    chunk.loadKeys(shared.second, arguments, first);
}

  const Arguments &arguments;
  Chunk chunk;
  GradientMemory &shared;
  // The terms of those gradients that come through the states, without decays.
  Strip<kChunk> ofQueries, ofReads, ofWrites;
};
