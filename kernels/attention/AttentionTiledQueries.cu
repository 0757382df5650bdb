// The gradient of the queries. That of the keys has kernels of its own, which
// compute the scores again. This needs no atomic sum and no f32 copy.

// Without kGain. The four threads that hold a row share the sum.
INLINE float findMeanSlope(const Head &head, int query) {
  float sum = 0;
  UNROLL for (int first = 0; first < kValueSize; first += 32) {
    const int k = first + lane() % 4 * 8;
    if (kValueSize % 32 != 0 && k >= kValueSize)
      continue;
    float output[8], slope[8];
    loadPack(output, head.ofQuery<Output>(query) + k);
    loadPack(slope, head.ofQuery<OutputGradient>(query) + k);
    UNROLL for (int j = 0; j < 8; ++j) sum += output[j] * slope[j];
  }
  return reduceThreads<4>(sum, Sum()) * (1 / kGain);
}

struct Shared {
  Tile<kOwn, kKeyDepth> queries;
  Tile<kOwn, kValueDepth> incoming;
  KeySteps steps;
};

INLINE void queries(const Arguments &arguments) {
  constexpr int kWidth = kKeyDepth / kSlices;
  Shared &shared = viewShared<Shared>();
  KeySteps &steps = shared.steps;
  const QueryOwner own(arguments);
  if (own.isIdle)
    return;
  const Head head{arguments, own.row, own.head};
  Staged<kOwn, kKeySize, kKeyDepth, false>().load<Query, kQueries>(
      shared.queries, arguments, own.row, own.head, own.first);
  Staged<kOwn, kValueSize, kValueDepth, false>().load<OutputGradient, kQueries>(
      shared.incoming, arguments, own.row, own.head, own.first);
  float logSums[2], means[2];
  const auto start = [&] {
    UNROLL for (int row = 0; row < 2; ++row) {
      const int query = own.first + rowOf(2 * row);
      const int position = min(query, own.row.queries() - 1);
      logSums[row] = decodeLogSum(head.logSum(position), own.row, query);
      means[row] = findMeanSlope(head, position);
    }
    UNROLL for (int row = 0; row < 2; ++row)
      if (const int query = own.first + rowOf(2 * row);
          own.leads() && lane() % 4 == 0 && slice() == 0 && query < own.row.queries())
        head.meanSlope(query) = means[row];
  };

  Keeps<kOwn, kStep> keeps;
  Strip<kWidth> gradient;
  steps.forEach(head, own.first, keeps, gradient, start, [&](int firstKey, u32 stage) {
    Strip<kStep> scores = multiplyRows<kKeySize>(shared.queries, steps.keys[stage]);
    Strip<kStep> slopes = multiplyRows<kValueSize>(shared.incoming, steps.values[stage]);
    awaitProducts(scores, slopes);
    EACH_OF(kStep) {
      const float slope = keeps.keep<false>(slopes.at[n][e], n, e);
      slopes.at[n][e] = (slope - means[e / 2]) * capProduct(scores.at[n][e]);
    }
    steps.score(scores, head, own.first, firstKey, stage);
    EACH_OF(kStep) slopes.at[n][e] *= twoToThe(scores.at[n][e] - logSums[e / 2]);
    mixRows(gradient, slopes, steps.keys[stage]);
  });
  own.join<false>(gradient.at, steps, Sum());
  if (!own.leads())
    return;
  EACH_OF(kWidth) gradient.at[n][e] *= kScale * kGain;
  storeStrip<QueryGradient, kKeySize>(gradient, shared.queries, arguments, own.row,
                                      own.head, own.first, own.row.queries());
}
