// One thread collects what one pack of channels at one position gets from each
// window that holds it, so nothing is added atomically.

// Calls `visit` with each window along an axis that reads `at`, and the tap
// with which it does.
template <typename Axis, typename Visitor>
INLINE void forEachReader(int at, Visitor visit) {
  constexpr int kMost = (Axis::kTaps - 1) * Axis::kDilation / Axis::kStride + 1;
  const int last = (at + Axis::kPadding) / Axis::kStride;
#pragma unroll 3
  for (int back = 0; back < kMost; ++back) {
    const int window = last - back;
    const int reach = at + Axis::kPadding - window * Axis::kStride;
    if (window >= 0 && window < Axis::kWindows &&
        reach % Axis::kDilation == 0 && reach / Axis::kDilation < Axis::kTaps)
      visit(window, reach / Axis::kDilation);
  }
}

INLINE void pool(const Arguments &arguments) {
  if (globalThread() >= kBatch * kPositions * kPacks)
    return;
  const Index thread = globalThread();
  const Index row = thread / Index{kPacks};
  const u32 position = row % Index{kPositions};
  const u64 first =
      row / Index{kPositions} * kWindows * kPacks + thread % Index{kPacks};
  float sums[kWidth] = {};
  const auto collect = [&](i64 window, int tap) {
    const u64 offset = (first + window * kPacks) * kWidth;
    float terms[kWidth];
    loadPack(terms, Pooled::at(arguments) + offset);
    if (kTakesMaximum) {
      int choices[kWidth];
      loadPack(choices, Choices::at(arguments) + offset);
      EACH_IN_PACK sums[j] += choices[j] == tap ? terms[j] : 0;
    } else {
      EACH_IN_PACK sums[j] += terms[j] * (1.0f / kTaps);
    }
  };
  const int line = position / Width::kSize;
  forEachReader<Depth>(line / Height::kSize, [&](int z, int deep) {
    forEachReader<Height>(line % Height::kSize, [&](int y, int down) {
      forEachReader<Width>(position % Width::kSize, [&](int x, int across) {
        collect((i64{z} * Height::kWindows + y) * Width::kWindows + x,
                (deep * Height::kTaps + down) * Width::kTaps + across);
      });
    });
  });
  storePack(Image::at(arguments) + u64{thread} * kWidth, sums);
}
