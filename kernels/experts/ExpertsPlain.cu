// The products without tensor cores: for f32, any sizes, and any card. A thread
// sums four rows by four columns.

constexpr int kStep = 16;
using Sums = float[4][4];

// Both functions take a row or column of the tile, and a depth.
template <bool LeftIsDeep, bool RightIsDeep, typename Left, typename Right>
INLINE void accumulate(Sums &sums, int depth, Left left, Right right) {
  __shared__ __align__(16) float tiles[2][kStep][kRows + 4];
  // Neighbouring threads read along the axis that is dense in memory.
  const auto fill = [&](auto &tile, bool isDeep, int first, auto read) {
  UNROLL for (int pass = 0; pass < kStep * kRows / kThreads; ++pass) {
      const int at = pass * kThreads + threadIdx.x;
      const int k = isDeep ? at % kStep : at / kRows;
      const int line = isDeep ? at / kStep : at % kRows;
      tile[k][line] = first + k < depth ? read(line, first + k) : 0.0f;
    }
  };
  for (int first = 0; first < depth; first += kStep) {
    __syncthreads();
    fill(tiles[0], LeftIsDeep, first, left);
    fill(tiles[1], RightIsDeep, first, right);
    __syncthreads();
    UNROLL for (int k = 0; k < kStep; ++k) {
      float a[4], b[4];
      loadPack(a, &tiles[0][k][threadIdx.x / 16 * 4]);
      loadPack(b, &tiles[1][k][threadIdx.x % 16 * 4]);
      UNROLL for (int i = 0; i < 16; ++i)
        sums[i / 4][i % 4] = fmaf(a[i / 4], b[i % 4], sums[i / 4][i % 4]);
    }
  }
}

template <typename Rows, typename Weights>
INLINE void addProduct(Sums &sums, const Arguments &arguments, const Task &task,
                       int depth) {
  accumulate<true, Weights::kSecondStride == 1>(
      sums, depth,
      [&](int row, int k) {
        return row < task.count ? widen(task.rowOf<Rows>(arguments, row)[k]) : 0;
      },
      [&](int column, int k) {
        column += task.firstColumn;
        return column < kAllColumns
                   ? widen(*Weights::at(arguments, task.expert, k, column))
                   : 0;
      });
}

INLINE void multiply(const Arguments &arguments) {
  const Task task(arguments);
  if (task.isIdle())
    return;
  Sums sums = {};
  if constexpr (kIsOuter) {
    accumulate<false, false>(
        sums, task.count,
        [&](int row, int k) {
          row += task.firstRow;
          return row < kDepth ? widen(task.rowOf<Lhs>(arguments, k)[row]) : 0;
        },
        [&](int column, int k) {
          column += task.firstColumn;
          return column < kAllColumns
                     ? widen(task.rowOf<Rhs>(arguments, k)[column])
                     : 0;
        });
  } else if (task.expert < kExperts) {
    if constexpr (kThinDepth > 0)
      addProduct<ThinLhs, ThinRhs>(sums, arguments, task, kThinDepth);
    addProduct<Lhs, Rhs>(sums, arguments, task, kDepth);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    auto *row = task.resultAt(arguments, threadIdx.x / 16 * 4 + i);
    UNROLL for (int j = 0; j < 4; ++j)
      if (const int column = threadIdx.x % 16 * 4 + j;
          row && task.firstColumn + column < kAllColumns)
        narrow(row[column], sums[i][j] + task.biasAt(arguments, column));
  }
}
