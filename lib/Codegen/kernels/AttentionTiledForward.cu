INLINE void forward(const Arguments &arguments) {
  __shared__ Tile<kOwn> queries;
  __shared__ KeySteps steps;
  const Owner<kHeads, kQueries, kCausal> own;
  const Head head{arguments, own.batch, own.head};
  Staged<kOwn> ownQueries;
  ownQueries.load<Query, kQueries>(arguments, own.batch, own.head, own.first);
  const auto start = [&] { ownQueries.store(queries); };

  Keeps<kOwn, kStep> keeps;
  Strip<kDepth> output;
  float largest[2] = {-infinity(), -infinity()}, total[2] = {};
  steps.forEach(head, own.first, keeps, output, start, [&](int firstKey) {
    Strip<kStep> weights = multiplyRows(queries, steps.keys);
    awaitProducts(weights);
    steps.score(weights, head, own.first, firstKey);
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
      weights.at[n][e] = keeps.keep(weight, rowOf(e), columnOf(n, e));
    }
    mixRows(output, weights, steps.values);
  });

  UNROLL for (int row = 0; row < 2; ++row) {
    const float sum = reduceThreads<4>(total[row], Sum());
    const int query = own.first + rowOf(2 * row);
    if (lane() % 4 == 0 && query < kQueries)
      *LogSumExp::at(arguments, own.batch, own.head, query) =
          largest[row] / kLog2E + logf(sum);
    total[row] = sum == 0 ? 0 : kGain / sum;
  }
  EACH_OF(kDepth) output.at[n][e] *= total[e / 2];
  storeStrip<Output, kQueries>(output, arguments, own.batch, own.head,
                               own.first);
}
