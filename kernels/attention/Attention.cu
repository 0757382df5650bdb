// Attention for what neither cuDNN nor the tiles take, such as fp32. It stores
// no scores. One warp owns one query or one key; its lanes each score one
// partner, then share out the features.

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
  struct Score {
    float value, slopeOfCap;
  };
  INLINE Score score() const {
    const float bias = of.bias(query, key);
    if (bias == -infinity())
      return {bias, 0};
    float product = dot<kKeySize>(of.ofQuery<Query>(query), of.ofKey<Key>(key));
    const float slope = capProduct(product);
    return {bias + kScale * product, slope};
  }

  INLINE float dropoutGain() const {
    if constexpr (kDropThreshold == 0)
      return 1;
    return draw(of.randomKey(), query * kDrawsPerQuery + key) >= kDropThreshold ? kGain : 0;
  }

  Head of;
  int query, key;
};

// What this warp owns.
template <i64 Heads, i64 Padded>
struct Owner {
  static constexpr i64 kPositions = kIsPacked ? kSlots : Padded;

  INLINE explicit Owner(const Arguments &arguments) {
    const int group = globalThread() / 32 / kPositions / Heads;
    row = Row::padded(group);
    isIdle = group >= kGroups;
    if constexpr (kIsPacked)
      isIdle = isIdle || !findRow<1>(row, arguments, group, position);
  }

  Row row;
  int head = globalThread() / 32 / kPositions % Heads;
  int position = globalThread() / 32 % kPositions;
  bool isIdle;
};
