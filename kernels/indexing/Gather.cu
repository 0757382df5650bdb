// One thread copies one pack of a row.
INLINE void gather(const Arguments &arguments) {
  const u64 first = globalThread() * kWidth;
  if (first >= kOuter * shorten(arguments, kIndices) * kInner)
    return;
  const u64 row = first / kInner;
  const i64 entry =
      findEntry(widen(Indices::at(arguments)[row % kAllIndices]), kEntries);
  decltype(widen(Table::Element())) values[kWidth];
  // NaN makes the step skip, where a clamped index would train on a wrong row.
  UNROLL for (int j = 0; j < kWidth; ++j)
    values[j] = kHoldsFloats ? infinity() - infinity() : 0;
  if (entry >= 0)
    loadPack(values, Table::at(arguments) +
                         (row / kIndices * kEntries + entry) * kInner +
                         first % kInner);
  storePack(Rows::at(arguments) + first, values);
}
