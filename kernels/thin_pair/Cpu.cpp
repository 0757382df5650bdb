#include "cpu/Kernel.h"
#include "kernels/thin_pair/Contract.h"

#include <algorithm>

namespace memopt::cpu::thin_pair {

static Matrix readPart(const Tensor &tensor, int64_t row, int64_t rows,
                       int64_t column, int64_t columns,
                       std::vector<float> &storage) {
  const Dimensions &strides = tensor.view->strides;
  return readMatrix(tensor, row * strides[0] + column * strides[1],
                    {nullptr, rows, columns, strides[0], strides[1]}, storage);
}

void run(const Call &call) {
  constexpr int64_t kTile = 384;
  const ThinPairForm n(call.launch);
  const int64_t rows = shorten(call.launch, call.used, n.rows);
  const int64_t rowTiles = ceilDiv(rows, kTile);
  call.threads.forEach(rowTiles + ceilDiv(n.columns, kTile), [&](int64_t task) {
    thread_local std::vector<float> wideTile;
    thread_local std::vector<float> thinTile;
    thread_local std::vector<float> resultTile;
    const bool isForRows = task < rowTiles;
    const int64_t first = (isForRows ? task : task - rowTiles) * kTile;
    const int64_t count =
        std::min(kTile, (isForRows ? rows : n.columns) - first);
    const Matrix wide =
        isForRows
            ? readPart(call.inputs[0], first, count, 0, n.columns, wideTile)
            : readPart(call.inputs[0], 0, rows, first, count, wideTile)
                  .transposed();
    const Matrix thin = readPart(call.inputs[isForRows ? 1 : 2], 0,
                                 wide.columns, 0, n.rank, thinTile);
    if (!isForRows && n.isTransposed) {
      const Matrix result = makeMatrix(resultTile, n.rank, count);
      multiply(thin.transposed(), wide.transposed(), result, 1, 0);
      writeMatrix(result, call.outputs[1], first, n.columns);
    } else {
      const Matrix result = makeMatrix(resultTile, count, n.rank);
      multiply(wide, thin, result, 1, 0);
      writeMatrix(result, call.outputs[isForRows ? 0 : 1], first * n.rank,
                  n.rank);
    }
  });
}

} // namespace memopt::cpu::thin_pair
