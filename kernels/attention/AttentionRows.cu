// Where the tokens of a row of the batch lie, padded or end to end.

INLINE u32 thread() {
  return threadIdx.x % kThreads;
}
INLINE int lane() { return thread() % 32; }

struct Row {
  // A row of the padded batch, whole.
  static INLINE Row padded(int batch) { return {batch, batch, 0, 0, false}; }

  INLINE int queries() const { return kIsPacked ? length : kQueries; }
  INLINE int keys() const { return kIsPacked ? length : kKeys; }
  // Whether its tokens attend to each other, which unused slots do not.
  INLINE bool attends() const {
    return !kIsPacked || !isUnused;
  }

  template <typename Tensor>
  INLINE auto *at(const Arguments &arguments, i64 position, int head) const {
    return Tensor::at(arguments, group, (kIsPacked ? offset : 0) + position,
                      head);
  }

  // Of a tensor with a number for each head and query.
  INLINE i64 placeOf(int head, int query) const {
    return (group * kHeads + head) * kSlots + (kIsPacked ? offset : 0) + query;
  }

  int batch;
  int group, offset, length;
  bool isUnused;
};

// Cuts each packed row of a micro-batch into runs of `Unit` tokens, and then
// the unused slots. Finds the row of the run with this `index`, which becomes
// its index in that row. A whole warp asks together.
template <int Unit>
INLINE bool findRow(Row &row, const Arguments &arguments, int group,
                    int &index) {
  const int used = shorten(arguments, kSlots);
  int offset = 0;
  for (int first = 0; first < kBatch; first += 32) {
    const int *span =
        Spans::at(arguments, group, min(first + lane(), int{kBatch} - 1));
    const int length =
        first + lane() < kBatch ? min(max(span[1], 0), int{kQueries}) : 0;
    const int batch = min(max(span[0], 0), int{kBatch} - 1);
    const int ownRuns = (length + Unit - 1) / Unit;
    int end = length, runs = ownRuns;
  UNROLL for (int gap = 1; gap < 32 && gap < kBatch; gap *= 2) {
      const int earlierEnd = __shfl_up_sync(kWholeWarp, end, gap);
      const int earlierRuns = __shfl_up_sync(kWholeWarp, runs, gap);
      end += lane() >= gap ? earlierEnd : 0;
      runs += lane() >= gap ? earlierRuns : 0;
    }
    const auto from = [](int value, int holder) {
      return __shfl_sync(kWholeWarp, value, holder);
    };
    if (const u32 reached = __ballot_sync(kWholeWarp, runs > index)) {
      const int holder = __ffs(reached) - 1;
      row = {from(batch, holder), group, offset + from(end - length, holder),
             from(length, holder), false};
      index -= from(runs - ownRuns, holder);
      return row.offset + row.length <= used;
    }
    constexpr int kLastLane = kBatch < 32 ? kBatch - 1 : 31;
    offset += from(end, kLastLane);
    index -= from(runs, kLastLane);
  }
  row = {0, group, offset, used - offset, true};
  return i64{index} * Unit < row.length;
}
