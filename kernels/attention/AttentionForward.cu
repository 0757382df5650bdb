// An online softmax (Milakov and Gimelshein, 2018) over 32 keys at a time.
INLINE void forward(const Arguments &arguments) {
  const Owner<kHeads, kQueries> own(arguments);
  if (own.isIdle)
    return;
  const Head head{arguments, own.row, own.head};
  Accumulator<kValueSize> output;
  float largest = head.sink();
  float total = largest == -infinity() ? 0 : 1;
  const auto [begin, end] = head.findReach<false>(own.position, 1);
  for (int first = begin; first < end; first += 32) {
    if (!head.meets(own.position, 1, first, 32))
      continue;
    const Pair pair{head, own.position, first + lane()};
    const float score = pair.score().value;
    const float next = Max()(largest, reduceThreads<32>(score, Max()));
    if (next == -infinity())
      continue;
    const float weight = expf(score - next);
    const float shrink = expf(largest - next);
    largest = next;
    total = total * shrink + reduceThreads<32>(weight, Sum());
    output.scale(shrink);
    output.add(weight * pair.dropoutGain(), end - first,
               [&](int i) { return head.ofKey<Value>(first + i); });
  }
  output.scale(total == 0 ? 0 : 1 / total);
  output.store(head.ofQuery<Output>(own.position));
  if (lane() == 0)
    head.logSum(own.position) = largest + logf(total);
}
