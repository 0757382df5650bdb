struct Slopes {
  // The weight with which the output took the value.
  float weight = 0;
  float ofScore = 0;
};

INLINE Slopes findSlopes(const Pair &pair) {
  const auto &[arguments, batch, head] = pair.of;
  const float score = pair.score();
  if (score == -infinity())
    return {};
  const float share =
      expf(score - *LogSumExp::at(arguments, batch, head, pair.query));
  const float gain = pair.dropoutGain();
  const float slope =
      gain *
      dot<kValueSize>(OutputGradient::at(arguments, batch, pair.query, head),
                      Value::at(arguments, batch, pair.key, head / kGroup));
  return {share * gain,
          kScale * share * (slope - meanSlopeOf(pair.of, pair.query))};
}

INLINE void queries(const Arguments &arguments) {
  const Owner<kHeads, kQueries> own;
  if (own.batch >= kBatch)
    return;
  const Head head{arguments, own.batch, own.head};
  const int query = own.position;
  if (lane() == 0)
    meanSlopeOf(head, query) = dot<kValueSize>(
        OutputGradient::at(arguments, own.batch, query, own.head),
        Output::at(arguments, own.batch, query, own.head));
  __syncwarp();
  Accumulator<kKeySize> gradient;
  for (int first = 0; first < kKeys; first += 32) {
    if (!head.meets(query, 1, first, 32))
      continue;
    const Slopes slopes = findSlopes({head, query, first + lane()});
    gradient.add(slopes.ofScore, kKeys - first, [&](int i) {
      return Key::at(arguments, own.batch, first + i, own.head / kGroup);
    });
  }
  gradient.store(QueryGradient::at(arguments, own.batch, query, own.head));
}

INLINE void keys(const Arguments &arguments) {
  const Owner<kKeyHeads, kKeys> own;
  if (own.batch >= kBatch)
    return;
  const int key = own.position;
  Accumulator<kKeySize> keyGradient;
  Accumulator<kValueSize> valueGradient;
  for (int member = 0; member < kGroup; ++member) {
    const Head head{arguments, own.batch, own.head * kGroup + member};
    for (int first = 0; first < kQueries; first += 32) {
      if (!head.meets(first, 32, key, 1))
        continue;
      const Slopes slopes = findSlopes({head, first + lane(), key});
      keyGradient.add(slopes.ofScore, kQueries - first, [&](int i) {
        return Query::at(arguments, own.batch, first + i, head.head);
      });
      valueGradient.add(slopes.weight, kQueries - first, [&](int i) {
        return OutputGradient::at(arguments, own.batch, first + i, head.head);
      });
    }
  }
  keyGradient.store(KeyGradient::at(arguments, own.batch, key, own.head));
  valueGradient.store(ValueGradient::at(arguments, own.batch, key, own.head));
}
