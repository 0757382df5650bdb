#include "cpu/Kernel.h"
#include "kernels/matmul/Contract.h"

#include <algorithm>

namespace memopt::cpu::matmul {

void run(const Call &call) {
  constexpr int64_t kTile = 384;
  const MatmulForm form(call.launch, call.used);
  const int64_t rowTiles = ceilDiv(form.rows, kTile);
  const int64_t columnTiles = ceilDiv(form.columns, kTile);

  call.threads.forEach(form.batch * rowTiles * columnTiles, [&](int64_t task) {
    const int64_t column = task % columnTiles * kTile;
    const int64_t row = task / columnTiles % rowTiles * kTile;
    const int64_t batch = task / columnTiles / rowTiles;
    const int64_t rows = std::min(kTile, form.rows - row);
    const int64_t columns = std::min(kTile, form.columns - column);

    thread_local std::vector<float> lhsTile;
    thread_local std::vector<float> rhsTile;
    thread_local std::vector<float> resultTile;
    const Matrix result = makeMatrix(resultTile, rows, columns);
    const int64_t corner = (batch * form.rows + row) * form.columns + column;
    const bool adds = form.hasBias || form.hasAddend;
    for (int64_t index = 0; adds && index < rows; ++index)
      call.inputs[2].load(form.hasBias ? column : corner + index * form.columns,
                          columns, result.row(index), DType::F32);
    multiply(
        readMatrix(call.inputs[0], batch * form.lhs.batch + row * form.lhs.row,
                   {nullptr, rows, form.depth, form.lhs.row, form.lhs.column},
                   lhsTile),
        readMatrix(
            call.inputs[1], batch * form.rhs.batch + column * form.rhs.column,
            {nullptr, form.depth, columns, form.rhs.row, form.rhs.column},
            rhsTile),
        result, 1, adds ? 1 : 0);
    writeMatrix(result, call.outputs[0], corner, form.columns);
  });
}

} // namespace memopt::cpu::matmul
