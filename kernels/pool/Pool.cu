// One thread gives one pack of channels at one position. `Depth`, `Height` and
// `Width` describe the axes.

template <typename Axis>
INLINE bool isInside(int at) {
  return at >= 0 && at < Axis::kSize;
}

template <typename Axis>
INLINE int startOf(int window) {
  return window * Axis::kStride - Axis::kPadding;
}

INLINE void pool(const Arguments &arguments) {
  if (globalThread() >= kBatch * kWindows * kPacks)
    return;
  const Index thread = globalThread();
  const Index row = thread / Index{kPacks};
  const u32 window = row % Index{kWindows};
  const int front = startOf<Depth>(window / Width::kWindows / Height::kWindows);
  const int top = startOf<Height>(window / Width::kWindows % Height::kWindows);
  const int left = startOf<Width>(window % Width::kWindows);
  const Image::Element *image =
      Image::at(arguments) +
      (row / Index{kWindows} * kPositions * kPacks + thread % Index{kPacks}) *
          kWidth;
  float results[kWidth];
  int choices[kWidth];
  EACH_IN_PACK results[j] = kTakesMaximum ? -infinity() : 0;
  EACH_IN_PACK choices[j] = -1;
#pragma unroll 9
  for (int tap = 0; tap < kTaps; ++tap) {
    const int z = front + tap / Width::kTaps / Height::kTaps * Depth::kDilation;
    const int y = top + tap / Width::kTaps % Height::kTaps * Height::kDilation;
    const int x = left + tap % Width::kTaps * Width::kDilation;
    if (!isInside<Depth>(z) || !isInside<Height>(y) || !isInside<Width>(x))
      continue;
    float terms[kWidth];
    loadPack(terms, image + ((i64{z} * Height::kSize + y) * Width::kSize + x) *
                                kPacks * kWidth);
    EACH_IN_PACK {
      if (!kTakesMaximum) {
        results[j] += terms[j] * (1.0f / kTaps);
      } else if (choices[j] < 0 || terms[j] > results[j] ||
                 terms[j] != terms[j]) {
        results[j] = terms[j];
        choices[j] = tap;
      }
    }
  }
  storePack(Pooled::at(arguments) + u64{thread} * kWidth, results);
  if (kTakesMaximum)
    storePack(Choices::at(arguments) + u64{thread} * kWidth, choices);
}
