// An online softmax (Milakov and Gimelshein, 2018) over 32 keys at a time.
KERNEL NAME_forward(Arguments arguments) {
  const auto [batch, head, query, unused] = findOwnQuery();
  if (batch >= kBatch)
    return;
  const i64 keys = countKeysFor(query);
  Accumulator<kValueSize> output;
  float largest = -infinity();
  float total = 0;
  for (i64 first = 0; first < keys; first += 32) {
    const Pair pair{batch, head, query, first + lane()};
    const float score = pair.score(arguments);
    const float next = Max()(largest, reduceThreads<32>(score, Max()));
    if (next == -infinity())
      continue;
    const float weight = expf(score - next);
    const float shrink = expf(largest - next);
    largest = next;
    total = total * shrink + reduceThreads<32>(weight, Sum());
    output.scale(shrink);
    output.add(weight * pair.dropoutGain(arguments), keys - first, [&](int i) {
      return Value::at(arguments, pair.batch, first + i, pair.head / kGroup);
    });
  }
  output.scale(total == 0 ? 0 : 1 / total);
  output.store(Output::at(arguments, batch, query, head));
  if (lane() == 0)
    *LogSumExp::at(arguments, batch, head, query) = largest + logf(total);
}
