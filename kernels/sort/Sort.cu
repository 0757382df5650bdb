// One block sorts one row's positions in place, by a bitonic network (Batcher,
// 1968). Each merge starts by mirroring, so all comparisons point the same way,
// and those that reach past the row can be left out.
INLINE void sort(const Arguments &arguments) {
  const auto *keys = Keys::at(arguments) + blockIdx.x * kColumns;
  i64 *order = Order::at(arguments) + blockIdx.x * kColumns;
  const auto isBelow = [](auto low, auto high) {
    return low == low && (low < high || high != high);
  };
  for (u32 at = threadIdx.x; at < kColumns; at += kThreads)
    order[at] = at;
  for (u64 run = 2; run / 2 < kColumns; run *= 2) {
    for (u32 distance = run / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (u32 at = threadIdx.x; at < kColumns; at += kThreads) {
        const u32 partner = at ^ (distance == run / 2 ? run - 1 : distance);
        if (partner < at || partner >= kColumns)
          continue;
        const i64 first = order[at], second = order[partner];
        const auto low = widen(keys[kDescending ? second : first]);
        const auto high = widen(keys[kDescending ? first : second]);
        if (isBelow(high, low) || (!isBelow(low, high) && second < first)) {
          order[at] = second;
          order[partner] = first;
        }
      }
    }
  }
}
