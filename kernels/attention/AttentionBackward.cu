struct Slopes {
  // The weight with which the output took the value.
  float weight = 0;
  float ofScore = 0;
};

INLINE Slopes findSlopes(const Pair &pair) {
  const Head &head = pair.of;
  const auto [score, slopeOfCap] = pair.score();
  if (score == -infinity())
    return {};
  const float share = expf(score - head.logSum(pair.query));
  const float gain = pair.dropoutGain();
  const float slope =
      gain * dot<kValueSize>(head.ofQuery<OutputGradient>(pair.query),
                             head.ofKey<Value>(pair.key));
  return {share * gain,
          kScale * slopeOfCap * share * (slope - head.meanSlope(pair.query))};
}

INLINE void queries(const Arguments &arguments) {
  const Owner<kHeads, kQueries> own(arguments);
  if (own.isIdle)
    return;
  const Head head{arguments, own.row, own.head};
  const int query = own.position;
  if (lane() == 0)
    head.meanSlope(query) = dot<kValueSize>(head.ofQuery<OutputGradient>(query),
                                            head.ofQuery<Output>(query));
  __syncwarp();
  Accumulator<kKeySize> gradient;
  const auto [begin, end] = head.findReach<false>(query, 1);
  for (int first = begin; first < end; first += 32) {
    if (!head.meets(query, 1, first, 32))
      continue;
    const Slopes slopes = findSlopes({head, query, first + lane()});
    gradient.add(slopes.ofScore, end - first,
                 [&](int i) { return head.ofKey<Key>(first + i); });
  }
  gradient.store(head.ofQuery<QueryGradient>(query));
}

INLINE void keys(const Arguments &arguments) {
  const Owner<kKeyHeads, kKeys> own(arguments);
  if (own.isIdle)
    return;
  const int key = own.position;
  Accumulator<kKeySize> keyGradient;
  Accumulator<kValueSize> valueGradient;
  for (int member = 0; member < kGroup; ++member) {
    const Head head{arguments, own.row, own.head * kGroup + member};
    const auto [begin, end] = head.findReach<true>(key, 1);
    for (int first = begin; first < end; first += 32) {
      if (!head.meets(first, 32, key, 1))
        continue;
      const Slopes slopes = findSlopes({head, first + lane(), key});
      keyGradient.add(slopes.ofScore, end - first,
                      [&](int i) { return head.ofQuery<Query>(first + i); });
      valueGradient.add(slopes.weight, end - first, [&](int i) {
        return head.ofQuery<OutputGradient>(first + i);
      });
    }
  }
  keyGradient.store(own.row.at<KeyGradient>(arguments, key, own.head));
  valueGradient.store(own.row.at<ValueGradient>(arguments, key, own.head));
}
