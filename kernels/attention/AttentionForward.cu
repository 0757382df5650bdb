// An online softmax (Milakov and Gimelshein, 2018) over 32 keys at a time.
INLINE void forward(const Arguments &arguments) {
  const Owner<kHeads, kQueries> own;
  if (own.batch >= kBatch)
    return;
  const Head head{arguments, own.batch, own.head};
  Accumulator<kValueSize> output;
  float largest = -infinity();
  float total = 0;
  for (int first = 0; first < kKeys; first += 32) {
    if (!head.meets(own.position, 1, first, 32))
      continue;
    const Pair pair{head, own.position, first + lane()};
    const float score = pair.score();
    const float next = Max()(largest, reduceThreads<32>(score, Max()));
    if (next == -infinity())
      continue;
    const float weight = expf(score - next);
    const float shrink = expf(largest - next);
    largest = next;
    total = total * shrink + reduceThreads<32>(weight, Sum());
    output.scale(shrink);
    output.add(weight * pair.dropoutGain(), kKeys - first, [&](int i) {
      return Value::at(arguments, own.batch, first + i, own.head / kGroup);
    });
  }
  output.scale(total == 0 ? 0 : 1 / total);
  output.store(Output::at(arguments, own.batch, own.position, own.head));
  if (lane() == 0)
    *LogSumExp::at(arguments, own.batch, own.head, own.position) =
        largest + logf(total);
}
