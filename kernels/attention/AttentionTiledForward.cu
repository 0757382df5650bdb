struct Shared {
  union {
    Tile<kOwn, kKeyDepth> queries;
    Tile<kOwn, kValueDepth> output;
  };
  KeySteps steps;
};

INLINE void forward(const Arguments &arguments) {
  constexpr int kWidth = kValueDepth / kSlices;
  Shared &shared = viewShared<Shared>();
  KeySteps &steps = shared.steps;
  const QueryOwner own(arguments);
  if (own.isIdle)
    return;
  const Head head{arguments, own.row, own.head};
  Staged<kOwn, kKeySize, kKeyDepth, false>().load<Query, kQueries>(
      shared.queries, arguments, own.row, own.head, own.first);

  Keeps<kOwn, kStep> keeps;
  Strip<kWidth> output;
  float largest[2] = {-infinity(), -infinity()}, total[2] = {};
  steps.forEach(head, own.first, keeps, output, [] {}, [&](int firstKey, u32 stage) {
    Strip<kStep> weights =
        multiplyRows<kKeySize>(shared.queries, steps.keys[stage]);
    awaitProducts(weights);
    EACH_OF(kStep) capProduct(weights.at[n][e]);
    steps.score(weights, head, own.first, firstKey, stage);
    float next[2] = {largest[0], largest[1]}, shrink[2];
    EACH_OF(kStep) next[e / 2] = fmaxf(next[e / 2], weights.at[n][e]);
  UNROLL for (int row = 0; row < 2; ++row) {
      const float top = reduceThreads<4>(next[row], Max());
      next[row] = top == -infinity() ? 0 : top;
      shrink[row] = twoToThe(largest[row] - next[row]);
      largest[row] = top;
      total[row] *= shrink[row];
    }
    EACH_OF(kWidth) output.at[n][e] *= shrink[e / 2];
    EACH_OF(kStep) {
      const float weight = twoToThe(weights.at[n][e] - next[e / 2]);
      total[e / 2] += weight;
      weights.at[n][e] = keeps.keep<false>(weight, n, e);
    }
    mixRows(output, weights, steps.values[stage]);
  });

  if constexpr (QueryOwner::kHasClusters) {
    float tops[1][4] = {{largest[0], largest[1]}}, totals[1][4] = {}, shrink[2];
    own.join<true>(tops, steps, Max());
    UNROLL for (int row = 0; row < 2; ++row) {
      const float top = tops[0][row];
      shrink[row] = top == -infinity() ? 0 : twoToThe(largest[row] - top);
      largest[row] = top;
      totals[0][row] = total[row] * shrink[row];
    }
    EACH_OF(kWidth) output.at[n][e] *= shrink[e / 2];
    own.join<false>(totals, steps, Sum());
    own.join<false>(output.at, steps, Sum());
    UNROLL for (int row = 0; row < 2; ++row) total[row] = totals[0][row];
  }
  if (!own.leads())
    return;
  UNROLL for (int row = 0; row < 2; ++row) {
    float sum = reduceThreads<4>(total[row], Sum()), shrink = 1;
    if (const float sink = head.sink() * kLog2E; sink > -infinity()) {
      const float top = fmaxf(largest[row], sink);
      shrink = twoToThe(largest[row] - top);
      sum = sum * shrink + twoToThe(sink - top);
      largest[row] = top;
    }
    const int query = own.first + rowOf(2 * row);
    if (lane() % 4 == 0 && slice() == 0 && query < own.row.queries())
      head.logSum(query) = largest[row] / kLog2E + logf(sum);
    total[row] = sum == 0 ? 0 : shrink * kGain / sum;
  }
  EACH_OF(kWidth) output.at[n][e] *= total[e / 2];
  storeStrip<Output, kValueSize>(output, shared.output, arguments, own.row,
                                 own.head, own.first, own.row.queries());
}
