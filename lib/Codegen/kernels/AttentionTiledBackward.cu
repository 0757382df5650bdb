// Queries and keys each have a kernel, which both compute the scores. That
// needs no atomic sum and no f32 copy of a gradient.

INLINE float loadLogSum(const Head &head, int query) {
  return *LogSumExp::at(head.arguments, head.batch, head.head,
                        min(query, Head::kLastQuery));
}

// As a power of two. It is infinite for a query that is past the end or sees no
// key, so that all its shares are zero.
INLINE float decodeLogSum(float loaded, int query) {
  return query >= kQueries || loaded == -infinity() ? infinity()
                                                    : loaded * kLog2E;
}

// Without kGain. The four threads that hold a row share the sum.
INLINE float findMeanSlope(const Head &head, int query) {
  const int position = min(query, Head::kLastQuery);
  float sum = 0;
  UNROLL for (int first = 0; first < kKeySize; first += 32) {
    const int k = first + lane() % 4 * 8;
    if (kKeySize % 32 != 0 && k >= kKeySize)
      continue;
    float output[8], slope[8];
    loadPack(output,
             Output::at(head.arguments, head.batch, position, head.head) + k);
    loadPack(slope,
             OutputGradient::at(head.arguments, head.batch, position, head.head) +
                 k);
  UNROLL for (int j = 0; j < 8; ++j) sum += output[j] * slope[j];
  }
  return reduceThreads<4>(sum, Sum()) * (1 / kGain);
}

INLINE void queries(const Arguments &arguments) {
  __shared__ Tile<kOwn> queries, incoming;
  __shared__ KeySteps steps;
  const Owner<kHeads, kQueries, kCausal> own;
  const Head head{arguments, own.batch, own.head};
  Staged<kOwn> ownQueries, ownIncoming;
  ownQueries.load<Query, kQueries>(arguments, own.batch, own.head, own.first);
  ownIncoming.load<OutputGradient, kQueries>(arguments, own.batch, own.head, own.first);
  float logSums[2], means[2];
  const auto start = [&] {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int query = own.first + rowOf(2 * row);
      logSums[row] = decodeLogSum(loadLogSum(head, query), query);
      means[row] = findMeanSlope(head, query);
    }
    ownQueries.store(queries);
    ownIncoming.store(incoming);
    UNROLL for (int row = 0; row < 2; ++row)
      if (const int query = own.first + rowOf(2 * row); lane() % 4 == 0 && query < kQueries)
        meanSlopeOf(head, query) = means[row];
  };

  Keeps<kOwn, kStep> keeps;
  Strip<kDepth> gradient;
  steps.forEach(head, own.first, keeps, gradient, start, [&](int firstKey) {
    Strip<kStep> scores = multiplyRows(queries, steps.keys);
    Strip<kStep> slopes = multiplyRows(incoming, steps.values);
    awaitProducts(scores, slopes);
    steps.score(scores, head, own.first, firstKey);
    EACH_OF(kStep) {
      const float slope =
          keeps.keep(slopes.at[n][e], rowOf(e), columnOf(n, e));
      slopes.at[n][e] =
          twoToThe(scores.at[n][e] - logSums[e / 2]) * (slope - means[e / 2]);
    }
    mixRows(gradient, slopes, steps.keys);
  });
  EACH_OF(kDepth) gradient.at[n][e] *= kScale * kGain;
  storeStrip<QueryGradient, kQueries>(gradient, arguments, own.batch, own.head,
                                      own.first);
}

INLINE void keys(const Arguments &arguments) {
  __shared__ Tile<kOwn> keys, values;
  __shared__ Tile<kStep> queries, incoming;
  __shared__ float2 logSumsAndMeans[kStep];
  const Owner<kKeyHeads, kKeys, false> own;

  Keeps<kStep, kOwn> keeps;
  Strip<kDepth> keyGradient, valueGradient;
#pragma unroll 1
  for (int member = 0; member < kGroup; ++member) {
    const Head head{arguments, own.batch, own.head * kGroup + member};
    const i64 randomKey = head.randomKey();
    float biases[2];
    const auto start = [&] {
      UNROLL for (int row = 0; row < 2; ++row) {
        const int key = own.first + rowOf(2 * row);
        biases[row] = Head::decodeBias(loadBiasOfKey(head, key), key) * kLog2E;
      }
      if (member > 0)
        return;
      Staged<kOwn> ownKeys, ownValues;
      ownKeys.load<Key, kKeys>(arguments, own.batch, own.head, own.first);
      ownValues.load<Value, kKeys>(arguments, own.batch, own.head, own.first);
      ownKeys.store(keys);
      ownValues.store(values);
    };
    Staged<kStep> nextQueries, nextIncoming;
    float2 nextSums;
    forEachStep<kQueries>(
        [&](int first) { return head.meets(first, kStep, own.first, kOwn); },
 start,
        [&](int first) {
          nextQueries.load<Query, kQueries>(arguments, head.batch, head.head,
                                            first);
          nextIncoming.load<OutputGradient, kQueries>(arguments, head.batch,
                                                      head.head, first);
          const int query = min(first + int(threadIdx.x % kStep), Head::kLastQuery);
          nextSums = {loadLogSum(head, query), meanSlopeOf(head, query)};
        },
        [&](int first) { keeps.draw(randomKey, first, own.first); },
        [&](int first) {
          nextQueries.store(queries);
          nextIncoming.store(incoming);
          if (threadIdx.x < kStep)
            logSumsAndMeans[threadIdx.x] = {decodeLogSum(nextSums.x, first + threadIdx.x) - biasOfStep(head, first, own.first), nextSums.y};
        },
        [&](int first) {
          Strip<kStep> weights = multiplyRows(keys, queries);
          Strip<kStep> slopes = multiplyRows(values, incoming);
          awaitProducts(weights, slopes);
          EACH_OF(kStep) {
            weights.at[n][e] =
                weights.at[n][e] * (kScale * kLog2E) + biases[e / 2];
          }
          addBiasOfPairs<true>(weights, head, own.first, first);
          EACH_OF(kStep) {
            const float2 sums = logSumsAndMeans[columnOf(n, e)];
            const float share = twoToThe(weights.at[n][e] - sums.x);
            weights.at[n][e] = keeps.keep(share, columnOf(n, e), rowOf(e));
            slopes.at[n][e] =
                weights.at[n][e] * slopes.at[n][e] - share * sums.y;
          }
          mixRows(valueGradient, weights, incoming);
          mixRows(keyGradient, slopes, queries);
        }, valueGradient, keyGradient);
  }
  EACH_OF(kDepth) keyGradient.at[n][e] *= kScale * kGain;
  EACH_OF(kDepth) valueGradient.at[n][e] *= kGain;
  storeStrip<KeyGradient, kKeys>(keyGradient, arguments, own.batch, own.head,
                                 own.first);
  storeStrip<ValueGradient, kKeys>(valueGradient, arguments, own.batch,
                                   own.head, own.first);
}
