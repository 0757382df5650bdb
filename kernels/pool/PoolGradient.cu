// One thread collects what one pack of channels in one cell gets from each
// window that holds it, so nothing is added atomically. Along an axis of stride
// two, a cell has the two positions that share their windows; else it has one.

template <typename Axis>
INLINE int firstPositionOf(int cell) {
  return Axis::kCell == 1 ? cell : cell * Axis::kCell - Axis::kPadding;
}

// The tap that reads the position `reach` beyond a window's start, or -1.
template <typename Axis>
INLINE int findTap(int reach) {
  const int tap = reach / Axis::kDilation;
  return reach % Axis::kDilation == 0 && tap < Axis::kTaps ? tap : -1;
}

// Calls `visit` with each window along an axis that may read a cell, and how
// far the cell lies beyond that window's start.
template <typename Axis, typename Visitor>
INLINE void forEachReader(int cell, Visitor visit) {
  constexpr int kMost = (Axis::kTaps - 1) * Axis::kDilation / Axis::kStride + 1;
  const u32 padded = firstPositionOf<Axis>(cell) + Axis::kPadding;
#pragma unroll 3
  for (int back = 0; back < kMost; ++back) {
    const int window = int(padded / Axis::kStride) - back;
    const int reach = padded % Axis::kStride + back * Axis::kStride;
    if (window >= 0 && window < Axis::kWindows &&
        (Axis::kCell > 1 || findTap<Axis>(reach) >= 0))
      visit(window, reach);
  }
}

#define EACH_IN_CELL                                                           \
  UNROLL for (int a = 0; a < Depth::kCell; ++a)                                \
      UNROLL for (int b = 0; b < Height::kCell; ++b)                           \
          UNROLL for (int c = 0; c < Width::kCell; ++c)

INLINE void pool(const Arguments &arguments) {
  constexpr i64 kCells = i64{Depth::kCells} * Height::kCells * Width::kCells;
  if (globalThread() >= kBatch * kCells * kPacks)
    return;
  const Index thread = globalThread();
  const Index row = thread / Index{kPacks}, pack = thread % Index{kPacks};
  const u64 image = row / Index{kCells};
  const u32 cell = row % Index{kCells}, line = cell / Width::kCells;
  const int cellZ = line / Height::kCells, cellY = line % Height::kCells;
  const int cellX = cell % Width::kCells;

  float sums[Depth::kCell][Height::kCell][Width::kCell][kWidth] = {};
  const auto collect = [&](i64 window, int deep, int down, int across) {
    const u64 offset = ((image * kWindows + window) * kPacks + pack) * kWidth;
    float terms[kWidth];
    int choices[kWidth];
    loadPack(terms, Pooled::at(arguments) + offset);
    if (kTakesMaximum)
      loadPack(choices, Choices::at(arguments) + offset);
    EACH_IN_CELL {
      const int z = findTap<Depth>(deep + a), y = findTap<Height>(down + b);
      const int x = findTap<Width>(across + c);
      if (z < 0 || y < 0 || x < 0)
        continue;
      const int tap = (z * Height::kTaps + y) * Width::kTaps + x;
      EACH_IN_PACK sums[a][b][c][j] += !kTakesMaximum
                                           ? terms[j] * (1.0f / kTaps)
                                       : choices[j] == tap ? terms[j]
                                                           : 0;
    }
  };
  forEachReader<Depth>(cellZ, [&](int z, int deep) {
    forEachReader<Height>(cellY, [&](int y, int down) {
      forEachReader<Width>(cellX, [&](int x, int across) {
        collect((i64{z} * Height::kWindows + y) * Width::kWindows + x, deep,
                down, across);
      });
    });
  });
  EACH_IN_CELL {
    const u32 z = firstPositionOf<Depth>(cellZ) + a,
              y = firstPositionOf<Height>(cellY) + b;
    const u32 x = firstPositionOf<Width>(cellX) + c;
    if (z >= Depth::kSize || y >= Height::kSize || x >= Width::kSize)
      continue;
    const u64 position =
        image * kPositions + (u64{z} * Height::kSize + y) * Width::kSize + x;
    storePack(Image::at(arguments) + (position * kPacks + pack) * kWidth,
              sums[a][b][c]);
  }
}
#undef EACH_IN_CELL
