// Attention for what cuDNN does not take, such as fp32. It stores no scores and
// draws the CPU's dropout mask. One warp owns one query or one key; its lanes
// each score one partner, then share out the features. It uses no tensor cores.

constexpr int kGroup = kHeads / kKeyHeads;

INLINE int lane() { return threadIdx.x % 32; }

template <int Size, typename T>
INLINE float dot(const T *a, const T *b) {
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < Size; ++i)
    sum += widen(a[i]) * widen(b[i]);
  return sum;
}

// A vector spread over the lanes of a warp.
template <int Size>
struct Accumulator {
  static constexpr int kPerLane = (Size + 31) / 32;

  // Adds rowAt(i) times the weight of lane i, for each of `count` lanes.
  template <typename RowAt>
  INLINE void add(float weight, i64 count, RowAt rowAt) {
    for (int i = 0; i < 32 && i < count; ++i) {
      const float factor = __shfl_sync(kWholeWarp, weight, i);
    UNROLL for (int j = 0; j < kPerLane; ++j)
        if (j * 32 + lane() < Size)
          sums[j] += factor * widen(rowAt(i)[j * 32 + lane()]);
    }
  }
  INLINE void scale(float factor) {
    UNROLL for (int j = 0; j < kPerLane; ++j) sums[j] *= factor;
  }
  template <typename T>
  INLINE void store(T *to) const {
    UNROLL for (int j = 0; j < kPerLane; ++j)
      if (j * 32 + lane() < Size)
        narrow(to[j * 32 + lane()], sums[j]);
  }

  float sums[kPerLane] = {};
};

// One query and one key of one head.
struct Pair {
  // Minus infinity where the key is hidden, or either is past the end.
  INLINE float score(const Arguments &arguments) const {
    if (query >= kQueries || key >= kKeys || (kCausal && key > query))
      return -infinity();
    float bias = 0;
    if constexpr (kHasBias)
      bias = widen(Bias::at(arguments, batch, head, query)[key]);
    if (bias <= kHiddenBias)
      return -infinity();
    return bias + kScale * dot<kKeySize>(
                               Query::at(arguments, batch, query, head),
                               Key::at(arguments, batch, key, head / kGroup));
  }

  INLINE float dropoutGain(const Arguments &arguments) const {
    if constexpr (kDropThreshold == 0)
      return 1;
    const i64 randomKey = widen(*RandomKeys::at(arguments, batch, head));
    return draw(randomKey, query * kKeys + key) >= kDropThreshold ? kGain : 0;
  }

  i64 batch, head, query, key;
};

// The query that this warp owns, with no key yet.
INLINE Pair findOwnQuery() {
  const i64 warp = globalThread() / 32;
  return {warp / kQueries / kHeads, warp / kQueries % kHeads, warp % kQueries};
}

INLINE i64 countKeysFor(i64 query) {
  return kCausal && query < kKeys ? query + 1 : kKeys;
}
