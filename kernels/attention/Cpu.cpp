// Attention for a block of queries at a time, so memory is linear in length.

#include "base/Random.h"
#include "cpu/Kernel.h"
#include "kernels/attention/CpuPattern.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace memopt::cpu::attention {
namespace {

constexpr int64_t kQueryBlock = 64;

/// All the queries of one batch row that share one head of keys and values.
class HeadGroup {
public:
  HeadGroup(const Call &call, const AttentionForm &form, const BatchRow &own,
            int64_t keyHead)
      : call(call), form(form), own(own), keyHead(keyHead),
        keyRows(form.isPacked() ? own.queries : own.keys),
        keys(read(AttentionForm::Key, keyHead, 0, keyRows)),
        values(read(AttentionForm::Value, keyHead, 0, keyRows)) {}

  void forward() {
    forEachBlock([&](const QueryBlock &block, const Matrix &queries) {
      const Matrix weights = score(block, queries);
      block.addBiases(weights);
      for (int64_t row = 0; row < queries.rows; ++row) {
        const std::span line(weights.row(row), weights.columns);
        const float logSum = normalize(line, sinkOf(block.head));
        call.outputs[1].store((own.group * form.heads + block.head) *
                                      form.slots +
                                  own.offset + block.first + row,
                              1, &logSum, DType::F32);
        drop(block, row, line);
      }
      write(mix(block, weights, values, 1), call.outputs[0], block.head,
            block.first);
    });
  }

  void backward() {
    const Matrix keyGradient = zeros(KeyGradient, keyRows, form.keySize);
    const Matrix valueGradient = zeros(ValueGradient, keyRows, form.valueSize);
    forEachBlock([&](const QueryBlock &block, const Matrix &queries) {
      const Matrix weights = score(block, queries);
      const Matrix capSlopes = findCapSlopes(weights);
      block.addBiases(weights);
      const Matrix incoming = read(AttentionForm::OutputGradient, block.head,
                                   block.first, queries.rows);
      const Matrix scoreGradient =
          compare(ScoreGradient, block, incoming, values, 1);
      for (int64_t row = 0; row < queries.rows; ++row) {
        const std::span line(weights.row(row), weights.columns);
        const std::span gradient(scoreGradient.row(row), weights.columns);
        normalize(line, sinkOf(block.head));
        drop(block, row, gradient);
        const auto mean = static_cast<float>(std::inner_product(
            line.begin(), line.end(), gradient.begin(), 0.0));
        for (int64_t column = 0; column < weights.columns; ++column)
          gradient[column] = line[column] * (gradient[column] - mean) *
                             capSlopes.row(row)[column];
        drop(block, row, line);
      }
      write(mix(block, scoreGradient, keys, form.scale), call.outputs[0],
            block.head, block.first);
      for (const KeyRun &run : block.runs) {
        multiply(columnsOf(scoreGradient, run).transposed(), queries,
                 rowsOf(keyGradient, run), form.scale, 1);
        multiply(columnsOf(weights, run).transposed(), incoming,
                 rowsOf(valueGradient, run), 1, 1);
      }
    });
    write(keyGradient, call.outputs[1], keyHead, 0);
    write(valueGradient, call.outputs[2], keyHead, 0);
  }

private:
  /// Tiles beyond those of the inputs.
  enum Tile : uint8_t {
    Scores = AttentionForm::OutputGradient + 1,
    Result,
    ScoreGradient,
    CapSlopes,
    KeyGradient,
    ValueGradient,
    TileCount
  };

  static std::vector<float> &storage(int tile) {
    thread_local std::array<std::vector<float>, TileCount> tiles;
    return tiles[tile];
  }

  static Matrix scratch(Tile tile, int64_t rows, int64_t columns) {
    return makeMatrix(storage(tile), rows, columns);
  }

  static Matrix zeros(Tile tile, int64_t rows, int64_t columns) {
    const Matrix matrix = scratch(tile, rows, columns);
    std::fill_n(matrix.data, rows * columns, 0.0F);
    return matrix;
  }

  static Matrix rowsOf(const Matrix &ofKeys, const KeyRun &run) {
    return {ofKeys.row(run.first), run.count, ofKeys.columns, ofKeys.rowStride,
            ofKeys.columnStride};
  }

  static Matrix columnsOf(const Matrix &scores, const KeyRun &run) {
    return {scores.data + run.column, scores.rows, run.count, scores.rowStride};
  }

  /// The products of each row with each of the block's rows of `ofKeys`.
  static Matrix compare(Tile tile, const QueryBlock &block, const Matrix &rows,
                        const Matrix &ofKeys, float scale) {
    const Matrix products = scratch(tile, rows.rows, block.columns);
    for (const KeyRun &run : block.runs)
      multiply(rows, rowsOf(ofKeys, run).transposed(), columnsOf(products, run),
               scale, 0);
    return products;
  }

  static Matrix mix(const QueryBlock &block, const Matrix &weights,
                    const Matrix &ofKeys, float scale) {
    const Matrix sums = zeros(Result, weights.rows, ofKeys.columns);
    for (const KeyRun &run : block.runs)
      multiply(columnsOf(weights, run), rowsOf(ofKeys, run), sums, scale, 1);
    return sums;
  }

  int64_t offsetOf(const View &view, int64_t head, int64_t position) const {
    return own.group * view.strides[0] +
           (own.offset + position) * view.strides[1] + head * view.strides[2];
  }

  Matrix read(int input, int64_t head, int64_t first, int64_t count) const {
    const View &view = *call.inputs[input].view;
    return readMatrix(
        call.inputs[input], offsetOf(view, head, first),
        {nullptr, count, view.shape[3], view.strides[1], view.strides[3]},
        storage(input));
  }

  void write(const Matrix &matrix, const Tensor &tensor, int64_t head,
             int64_t first) const {
    writeMatrix(matrix, tensor, offsetOf(*tensor.view, head, first),
                tensor.view->strides[1]);
  }

  template <typename Visitor>
  void forEachBlock(const Visitor &visit) const {
    const int64_t group = form.heads / form.keyHeads;
    for (int64_t head = keyHead * group; head < (keyHead + 1) * group; ++head)
      for (int64_t first = 0; first < own.queries; first += kQueryBlock) {
        const int64_t count = std::min(kQueryBlock, own.queries - first);
        visit(QueryBlock(call, form, own, head, first, count),
              read(AttentionForm::Query, head, first, count));
      }
  }

  Matrix score(const QueryBlock &block, const Matrix &queries) const {
    const Matrix scores = compare(Scores, block, queries, keys, form.scale);
    if (form.softcap > 0)
      for (float &each : std::span(scores.data, scores.rows * scores.columns))
        each = form.softcap * std::tanh(each / form.softcap);
    return scores;
  }

  /// The cap's derivative at each score, from what it gave.
  Matrix findCapSlopes(const Matrix &capped) const {
    const Matrix slopes = scratch(CapSlopes, capped.rows, capped.columns);
    std::transform(capped.data, capped.data + capped.rows * capped.columns,
                   slopes.data, [cap = form.softcap](float score) {
                     return cap > 0 ? 1 - score / cap * (score / cap) : 1;
                   });
    return slopes;
  }

  float sinkOf(int64_t head) const {
    float sink = kHidden;
    if (form.sinks >= 0)
      call.inputs[form.sinks].load(head, 1, &sink, DType::F32);
    return sink;
  }

  /// Softmax in place, with a share for the sink. A query that sees no key gets
  /// zeros.
  static float normalize(std::span<float> line, float sink) {
    if (std::ranges::all_of(line, [](float x) { return x == kHidden; })) {
      std::ranges::fill(line, 0.0F);
      return sink;
    }
    const float largest = std::max(std::ranges::max(line), sink);
    double sum = std::exp(sink - largest);
    for (float &value : line) {
      value = std::exp(value - largest);
      sum += value;
    }
    for (float &value : line)
      value /= static_cast<float>(sum);
    return largest + static_cast<float>(std::log(sum));
  }

  void drop(const QueryBlock &block, int64_t row, std::span<float> line) const {
    if (form.randomKeys < 0)
      return;
    int64_t randomKey = 0;
    call.inputs[form.randomKeys].load(own.index * form.heads + block.head, 1,
                                      &randomKey, DType::I64);
    const int64_t threshold = dropThreshold(form.dropout);
    const auto gain = static_cast<float>(1 / (1 - form.dropout));
    RandomDraws draw;
    const int64_t start = (block.first + row) * form.drawsPerQuery();
    for (const KeyRun &run : block.runs)
      for (int64_t index = 0; index < run.count; ++index)
        line[run.column + index] *=
            draw(randomKey, start + run.first + index) >= threshold ? gain : 0;
  }

  const Call &call;
  const AttentionForm &form;
  BatchRow own;
  int64_t keyHead;
  /// Those that get a gradient, seen or not.
  int64_t keyRows;
  Matrix keys;
  Matrix values;
};

} // namespace

void run(const Call &call) {
  const AttentionForm form(call.launch);
  const std::vector<BatchRow> rows = listRows(call, form);
  call.threads.forEach(std::ssize(rows) * form.keyHeads, [&](int64_t task) {
    HeadGroup group(call, form, rows[task / form.keyHeads],
                    task % form.keyHeads);
    if (form.isGradient)
      group.backward();
    else
      group.forward();
  });
}

} // namespace memopt::cpu::attention
