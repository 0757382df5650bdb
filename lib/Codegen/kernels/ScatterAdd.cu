INLINE void clear(const Arguments &arguments) {
  const float zeros[kWidth] = {};
  if (globalThread() * kWidth < kOuter * kEntries * kInner)
    storePack(Table::at(arguments) + globalThread() * kWidth, zeros);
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
INLINE void add(const Arguments &arguments) {
  constexpr int kSteps = kRowWidth / kAtOnce;
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const u64 first =
        ((u64{blockIdx.x} * kSteps + step) * kThreads + threadIdx.x) * kAtOnce;
    if (first >= kOuter * kIndices * kInner)
      return;
    float values[kAtOnce];
    loadPack(values, Rows::at(arguments) + first);
    const u64 row = first / kInner;
    const i64 entry =
        findEntry(widen(Indices::at(arguments)[row % kIndices]), kEntries);
    if (entry >= 0 && entry != kPaddingIndex)
      addPack(Table::at(arguments) +
                  (row / kIndices * kEntries + entry) * kInner + first % kInner,
              values);
  }
}
