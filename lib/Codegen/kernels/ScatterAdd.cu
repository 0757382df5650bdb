INLINE void clear(const Arguments &arguments) {
  const float zeros[kWidth] = {};
  if (globalThread() * kWidth < kOuter * kEntries * kInner)
    storePack(Table::at(arguments) + globalThread() * kWidth, zeros);
}

// Atomic, so the last bits of a repeated index's sum vary from run to run.
INLINE void add(const Arguments &arguments) {
  const u64 position = globalThread();
  if (position >= kOuter * kIndices * kInner)
    return;
  const u64 row = position / kInner;
  const i64 entry =
      findEntry(widen(Indices::at(arguments)[row % kIndices]), kEntries);
  if (entry >= 0 && entry != kPaddingIndex)
    atomicAdd(Table::at(arguments) +
                  (row / kIndices * kEntries + entry) * kInner +
                  position % kInner,
              widen(Rows::at(arguments)[position]));
}
