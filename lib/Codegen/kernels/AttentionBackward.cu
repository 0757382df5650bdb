struct Slopes {
  // The weight with which the output took the value.
  float weight = 0;
  float ofScore = 0;
};

INLINE float &meanSlopeOf(const Arguments &arguments, const Pair &pair) {
  return MeanSlopes::at(
      arguments)[(pair.batch * kHeads + pair.head) * kQueries + pair.query];
}

INLINE Slopes findSlopes(const Arguments &arguments, const Pair &pair) {
  const auto [batch, head, query, key] = pair;
  const float score = pair.score(arguments);
  if (score == -infinity())
    return {};
  const float share =
      expf(score - *LogSumExp::at(arguments, batch, head, query));
  const float gain = pair.dropoutGain(arguments);
  const float slope =
      gain * dot<kValueSize>(OutputGradient::at(arguments, batch, query, head),
                             Value::at(arguments, batch, key, head / kGroup));
  return {share * gain,
          kScale * share * (slope - meanSlopeOf(arguments, pair))};
}

KERNEL NAME_queries(Arguments arguments) {
  Pair pair = findOwnQuery();
  if (pair.batch >= kBatch)
    return;
  const auto [batch, head, query, unused] = pair;
  if (lane() == 0)
    meanSlopeOf(arguments, pair) =
        dot<kValueSize>(OutputGradient::at(arguments, batch, query, head),
                        Output::at(arguments, batch, query, head));
  __syncwarp();
  const i64 keys = countKeysFor(query);
  Accumulator<kKeySize> gradient;
  for (i64 first = 0; first < keys; first += 32) {
    pair.key = first + lane();
    gradient.add(findSlopes(arguments, pair).ofScore, keys - first, [&](int i) {
      return Key::at(arguments, pair.batch, first + i, pair.head / kGroup);
    });
  }
  gradient.store(QueryGradient::at(arguments, batch, query, head));
}

KERNEL NAME_keys(Arguments arguments) {
  const i64 warp = globalThread() / 32;
  const i64 key = warp % kKeys;
  const i64 keyHead = warp / kKeys % kKeyHeads;
  const i64 batch = warp / kKeys / kKeyHeads;
  if (batch >= kBatch)
    return;
  Accumulator<kKeySize> keyGradient;
  Accumulator<kValueSize> valueGradient;
  for (i64 head = keyHead * kGroup; head < (keyHead + 1) * kGroup; ++head) {
    for (i64 first = kCausal ? key : 0; first < kQueries; first += 32) {
      const Slopes slopes =
          findSlopes(arguments, {batch, head, first + lane(), key});
      keyGradient.add(slopes.ofScore, kQueries - first, [&](int i) {
        return Query::at(arguments, batch, first + i, head);
      });
      valueGradient.add(slopes.weight, kQueries - first, [&](int i) {
        return OutputGradient::at(arguments, batch, first + i, head);
      });
    }
  }
  keyGradient.store(KeyGradient::at(arguments, batch, key, keyHead));
  valueGradient.store(ValueGradient::at(arguments, batch, key, keyHead));
}
