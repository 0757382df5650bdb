#include "cpu/Kernel.h"
#include "kernels/experts/Contract.h"

#include <algorithm>

namespace memopt::cpu::experts {
namespace {

constexpr int64_t kTile = 384;

using Pairs = std::span<const int64_t>;

/// The pairs of each expert, and last those of none.
std::vector<std::vector<int64_t>> groupPairs(const Call &call,
                                             const ExpertsForm &form) {
  std::vector<int64_t> choices(call.shorten(form.tokens) * form.picks);
  call.inputs[ExpertsForm::kChoices].load(0, std::ssize(choices),
                                          choices.data(), DType::I64);
  std::vector<std::vector<int64_t>> groups(form.experts + 1);
  for (int64_t pair = 0; pair < std::ssize(choices); ++pair) {
    const int64_t choice = choices[pair];
    groups[choice >= 0 && choice < form.experts ? choice : form.experts]
        .push_back(pair);
  }
  return groups;
}

Matrix gatherRows(const Tensor &tensor, Pairs pairs, int64_t first,
                  int64_t count, std::vector<float> &storage) {
  const Matrix rows = makeMatrix(storage, std::ssize(pairs), count);
  for (int64_t row = 0; row < rows.rows; ++row)
    tensor.load(pairs[row] * tensor.view->shape[2] + first, count,
                rows.row(row), DType::F32);
  return rows;
}

Matrix makeZeros(std::vector<float> &storage, int64_t rows, int64_t columns) {
  const Matrix zeros = makeMatrix(storage, rows, columns);
  std::fill_n(zeros.data, rows * columns, 0.0F);
  return zeros;
}

/// Some columns of one expert's result.
struct Strip {
  int64_t expert;
  int64_t first;
  int64_t columns;
};

Matrix readWeights(const Tensor &weights, const Strip &strip,
                   std::vector<float> &storage) {
  const Dimensions &strides = weights.view->strides;
  return readMatrix(
      weights, strip.expert * strides[0] + strip.first * strides[2],
      {nullptr, weights.view->shape[1], strip.columns, strides[1], strides[2]},
      storage);
}

/// Rounded as `dequantize` would store them.
Matrix decodeWeights(const Tensor &stored, const QuantizedLayout &layout,
                     const ExpertsForm &form, const Strip &strip,
                     std::vector<float> &storage) {
  const Matrix decoded = form.isReversed
                             ? makeMatrix(storage, form.depth, strip.columns)
                             : makeMatrix(storage, strip.columns, form.depth);
  const int64_t width = form.isReversed ? form.columns : form.depth;
  const int64_t corner = strip.expert * form.depth * form.columns +
                         strip.first * (form.isReversed ? 1 : form.depth);
  std::vector<std::byte> rounded(decoded.columns * sizeOf(form.dtype));
  for (int64_t row = 0; row < decoded.rows; ++row) {
    float *values = decoded.row(row);
    dequantize(layout, stored.data, corner + row * width,
               std::span(values, decoded.columns));
    convert(values, DType::F32, 1, rounded.data(), form.dtype, decoded.columns);
    convert(rounded.data(), form.dtype, 1, values, DType::F32, decoded.columns);
  }
  return form.isReversed ? decoded : decoded.transposed();
}

void multiplyStrip(const Call &call, const ExpertsForm &form, Pairs pairs,
                   const Strip &strip) {
  thread_local std::vector<float> rowTile;
  thread_local std::vector<float> weightTile;
  thread_local std::vector<float> thinTile;
  thread_local std::vector<float> resultTile;
  const bool hasExpert = strip.expert < form.experts;
  const Tensor &rhs = call.inputs[ExpertsForm::kRhs];
  Matrix weights;
  if (hasExpert)
    weights = form.encoded
                  ? decodeWeights(rhs, *form.encoded, form, strip, weightTile)
                  : readWeights(rhs, strip, weightTile);
  for (int64_t first = 0; first < std::ssize(pairs); first += kTile) {
    const Pairs own =
        pairs.subspan(first, std::min(kTile, std::ssize(pairs) - first));
    const Matrix result = makeZeros(resultTile, std::ssize(own), strip.columns);
    const auto add = [&](int lhs, int64_t depth, const Matrix &factor) {
      multiply(gatherRows(call.inputs[lhs], own, 0, depth, rowTile), factor,
               result, 1, 1);
    };
    for (int64_t row = 0; hasExpert && form.bias >= 0 && row < result.rows;
         ++row)
      call.inputs[form.bias].load(strip.expert * form.columns + strip.first,
                                  strip.columns, result.row(row), DType::F32);
    if (hasExpert && form.thinDepth > 0)
      add(form.thinLhs, form.thinDepth,
          readWeights(call.inputs[form.thinRhs], strip, thinTile));
    if (hasExpert)
      add(ExpertsForm::kLhs, form.depth, weights);
    for (int64_t row = 0; row < result.rows; ++row)
      call.outputs[0].store(own[row] * form.columns + strip.first,
                            strip.columns, result.row(row), DType::F32);
  }
}

void sumStrip(const Call &call, const ExpertsForm &form, Pairs pairs,
              const Strip &strip) {
  thread_local std::vector<float> lhsTile;
  thread_local std::vector<float> rhsTile;
  thread_local std::vector<float> resultTile;
  const Matrix result = makeZeros(resultTile, form.depth, strip.columns);
  for (int64_t first = 0; first < std::ssize(pairs); first += kTile) {
    const Pairs own =
        pairs.subspan(first, std::min(kTile, std::ssize(pairs) - first));
    multiply(
        gatherRows(call.inputs[ExpertsForm::kLhs], own, 0, form.depth, lhsTile)
            .transposed(),
        gatherRows(call.inputs[ExpertsForm::kRhs], own, strip.first,
                   strip.columns, rhsTile),
        result, 1, 1);
  }
  writeMatrix(result, call.outputs[0],
              strip.expert * form.depth * form.columns + strip.first,
              form.columns);
}

} // namespace

void run(const Call &call) {
  const ExpertsForm form(call.launch);
  const std::vector<std::vector<int64_t>> groups = groupPairs(call, form);
  const int64_t strips = ceilDiv(form.columns, kTile);
  call.threads.forEach(std::ssize(groups) * strips, [&](int64_t task) {
    const int64_t first = task % strips * kTile;
    const Strip strip{task / strips, first,
                      std::min(kTile, form.columns - first)};
    const Pairs pairs = groups[strip.expert];
    if (form.isOuter && strip.expert < form.experts)
      sumStrip(call, form, pairs, strip);
    else if (!form.isOuter && !pairs.empty())
      multiplyStrip(call, form, pairs, strip);
  });
}

} // namespace memopt::cpu::experts
