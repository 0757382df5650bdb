// Queries and keys each have a kernel, which both compute the scores. That
// needs no atomic sum and no f32 copy of a gradient.

INLINE float &logSumOf(const Head &head, int query) {
  return *LogSumExp::at(head.arguments, head.batch, head.head, query);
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
  const QueryOwner own;
  if (own.isIdle())
    return;
  const Head head{arguments, own.batch, own.head};
  Staged<kOwn> ownQueries, ownIncoming;
  ownQueries.load<Query, kQueries>(queries, arguments, own.batch, own.head, own.first);
  ownIncoming.load<OutputGradient, kQueries>(incoming, arguments, own.batch, own.head, own.first);
  float logSums[2], means[2];
  const auto start = [&] {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int query = own.first + rowOf(2 * row);
      logSums[row] = decodeLogSum(logSumOf(head, min(query, Head::kLastQuery)), query);
      means[row] = findMeanSlope(head, query);
    }
    ownQueries.store(queries);
    ownIncoming.store(incoming);
    UNROLL for (int row = 0; row < 2; ++row)
      if (const int query = own.first + rowOf(2 * row); 
          own.leads() && lane() % 4 == 0 && query < kQueries)
        meanSlopeOf(head, query) = means[row];
  };

  Keeps<kOwn, kStep> keeps;
  Strip<kDepth> gradient;
  steps.forEach(head, own.first, keeps, gradient, start, [&](int firstKey, u32 stage) {
    Strip<kStep> scores = multiplyRows(queries, steps.keys[stage]);
    Strip<kStep> slopes = multiplyRows(incoming, steps.values[stage]);
    awaitProducts(scores, slopes);
    steps.score(scores, head, own.first, firstKey, stage);
    EACH_OF(kStep) {
      const float slope = keeps.keep<false>(slopes.at[n][e], n, e);
      slopes.at[n][e] =
          twoToThe(scores.at[n][e] - logSums[e / 2]) * (slope - means[e / 2]);
    }
    mixRows(gradient, slopes, steps.keys[stage]);
  });
  own.join<false>(gradient.at, steps, Sum());
  if (!own.leads())
    return;
  EACH_OF(kDepth) gradient.at[n][e] *= kScale * kGain;
  storeStrip<QueryGradient, kQueries>(gradient, queries, arguments, own.batch, own.head,
                                      own.first);
}

INLINE void keys(const Arguments &arguments) {
  __shared__ Tile<kOwn> keys, values;
  __shared__ Tile<kStep> partners[2][kStages];
  auto &queries = partners[0], &incoming = partners[1];
  // For each query its log-sum and its mean slope, of which a thread brings one.
  __shared__ __align__(16) float statistics[kStages][2 * kStep];
  __shared__ float biases[kOwn];
  const KeyOwner own;
  if (own.isIdle())
    return;

  Keeps<kStep, kOwn> keeps;
  Strip<kDepth> keyGradient, valueGradient;
#pragma unroll 1
  for (int member = 0; member < kGroup; ++member) {
    const Head head{arguments, own.batch, own.head * kGroup + member};
    const i64 randomKey = head.randomKey();
    const auto start = [&] {
      Staged<kOwn> ownKeys, ownValues;
      if (member == 0) {
        ownKeys.load<Key, kKeys>(keys, arguments, own.batch, own.head, own.first);
        ownValues.load<Value, kKeys>(values, arguments, own.batch, own.head, own.first);
        ownKeys.store(keys);
        ownValues.store(values);
      }
      if (const int key = own.first + thread(); thread() < kOwn)
        biases[thread()] = Head::decodeBias(loadBiasOfKey(head, key), key) * kLog2E;
    };
    Staged<kStep> nextQueries, nextIncoming;
    float nextStatistic;
    forEachStep<kQueries>(
        [&](int first) {
          return own.takes(first) ? head.meets(first, kStep, own.first, kOwn) : 0;
        },
        start,
        [&](int first, u32 stage) {
          nextQueries.load<Query, kQueries>(queries[stage], arguments,
                                            head.batch, head.head, first);
          nextIncoming.load<OutputGradient, kQueries>(
              incoming[stage], arguments, head.batch, head.head, first);
          const u32 slot = thread() % (2 * kStep);
          const int query = min(first + int(slot / 2), Head::kLastQuery);
          nextStatistic = *(slot % 2 ? &meanSlopeOf(head, query) : &logSumOf(head, query));
        },
        [&](int first) { keeps.draw(randomKey, first, own.first); },
        [&](int first, u32 stage, float biasOfStep) {
          nextQueries.store(queries[stage]);
          nextIncoming.store(incoming[stage]);
          const u32 slot = thread();
          const float logSum = decodeLogSum(nextStatistic, first + slot / 2) - biasOfStep;
          if (slot < 2 * kStep)
            statistics[stage][slot] = slot % 2 ? nextStatistic : logSum;
        },
        [&](int first, u32 stage) {
          Strip<kStep> weights = multiplyRows(keys, queries[stage]);
          Strip<kStep> slopes = multiplyRows(values, incoming[stage]);
          awaitProducts(weights, slopes);
          const float *ownBiases = biases + rowOf(0);
          EACH_OF(kStep) {
            weights.at[n][e] =
                weights.at[n][e] * (kScale * kLog2E) + ownBiases[e / 2 * 8];
          }
          addBiasOfPairs<true>(weights, head, own.first, first);
          const auto *pairs =
              reinterpret_cast<const float4 *>(statistics[stage]) + lane() % 4;
          EACH_OF(kStep) {
            const float4 pair = pairs[4 * n];
            const float share = twoToThe(weights.at[n][e] - (e % 2 ? pair.z : pair.x));
            weights.at[n][e] = keeps.keep<true>(share, n, e);
            slopes.at[n][e] = weights.at[n][e] * slopes.at[n][e] -
                              share * (e % 2 ? pair.w : pair.y);
          }
          mixRows(valueGradient, weights, incoming[stage]);
          mixRows(keyGradient, slopes, queries[stage]);
        },
        valueGradient, keyGradient);
  }
  own.join<false>(keyGradient.at, partners, Sum());
  own.join<false>(valueGradient.at, partners, Sum());
  if (!own.leads())
    return;
  EACH_OF(kDepth) keyGradient.at[n][e] *= kScale * kGain;
  EACH_OF(kDepth) valueGradient.at[n][e] *= kGain;
  storeStrip<KeyGradient, kKeys>(keyGradient, keys, arguments, own.batch,
                                 own.head, own.first);
  storeStrip<ValueGradient, kKeys>(valueGradient, values, arguments, own.batch,
                                   own.head, own.first);
}
