INLINE void forward(const Arguments &arguments) {
  __shared__ Tile<kOwn> queries;
  __shared__ KeySteps steps;
  const QueryOwner own;
  if (own.isIdle())
    return;
  const Head head{arguments, own.batch, own.head};
  Staged<kOwn> ownQueries;
  ownQueries.load<Query, kQueries>(queries, arguments, own.batch, own.head,
                                   own.first);
  const auto start = [&] { ownQueries.store(queries); };

  Keeps<kOwn, kStep> keeps;
  Strip<kDepth> output;
  float largest[2] = {-infinity(), -infinity()}, total[2] = {};
  steps.forEach(head, own.first, keeps, output, start, [&](int firstKey, u32 stage) {
    Strip<kStep> weights = multiplyRows(queries, steps.keys[stage]);
    awaitProducts(weights);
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
    EACH_OF(kDepth) output.at[n][e] *= shrink[e / 2];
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
    EACH_OF(kDepth) output.at[n][e] *= shrink[e / 2];
    own.join<false>(totals, steps, Sum());
    own.join<false>(output.at, steps, Sum());
    UNROLL for (int row = 0; row < 2; ++row) total[row] = totals[0][row];
  }
  if (!own.leads())
    return;
  UNROLL for (int row = 0; row < 2; ++row) {
    const float sum = reduceThreads<4>(total[row], Sum());
    const int query = own.first + rowOf(2 * row);
    if (lane() % 4 == 0 && query < kQueries)
      *LogSumExp::at(arguments, own.batch, own.head, query) =
          largest[row] / kLog2E + logf(sum);
    total[row] = sum == 0 ? 0 : kGain / sum;
  }
  EACH_OF(kDepth) output.at[n][e] *= total[e / 2];
  storeStrip<Output, kQueries>(output, queries, arguments, own.batch, own.head,
                               own.first);
}
