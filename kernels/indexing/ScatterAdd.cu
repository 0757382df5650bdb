// Where the element at `position` of the rows is added, if anywhere.
INLINE float *findPlace(const Arguments &arguments, u64 position) {
  const u64 row = position / kInner;
  const i64 entry =
      findEntry(widen(Indices::at(arguments)[row % kAllIndices]), kEntries);
  if (entry < 0 || entry == kPaddingIndex)
    return nullptr;
  return Table::at(arguments) + (row / kIndices * kEntries + entry) * kInner +
         position % kInner;
}

// The table's zeros are the first to leave the cache. The last threads clear
// the places of `kWarmed` elements again, so that `add` finds them there.
INLINE void clear(const Arguments &arguments) {
  constexpr u64 kPacks = kOuter * kEntries * kInner / kWidth;
  if (globalThread() < kPacks) {
    float *to = Table::at(arguments) + globalThread() * kWidth;
    if constexpr (kWidth == 4)
      __stcs(reinterpret_cast<float4 *>(to), float4{});
    else
      EACH_IN_PACK to[j] = 0;
  } else if (const i64 first = (globalThread() - kPacks) * kRowWidth;
             first < kWarmed) {
    const float zeros[kRowWidth] = {};
    if (float *to = findPlace(arguments, first))
      storePack(to, zeros);
  }
}

// Atomic, so the last bits of a repeated index's sum vary from run to run.
INLINE void addPack(float *to, const float (&values)[1]) {
  atomicAdd(to, values[0]);
}
#if HAS_WARP_GROUPS
INLINE void addPack(float *to, const float (&values)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}
constexpr int kAtOnce = kRowWidth == 4 ? 4 : 1;
#else
constexpr int kAtOnce = 1;
#endif

// A thread adds `kRowWidth` elements, each step's beside those of its warp.
// The blocks start where `clear` ended.
INLINE void add(const Arguments &arguments) {
  constexpr int kSteps = kRowWidth / kAtOnce;
  const u64 block = gridDim.x - 1 - blockIdx.x;
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const u64 first =
        ((block * kSteps + step) * kThreads + threadIdx.x) * kAtOnce;
    if (first >= kOuter * shorten(arguments, kIndices) * kInner)
      return;
    float values[kAtOnce];
    loadOnce(values, Rows::at(arguments) + first);
    if (float *to = findPlace(arguments, first))
      addPack(to, values);
  }
}
