// A convolution and its two gradients, as products with a matrix of patches
// that holds what a tile of windows reads.

#include "cpu/Kernel.h"
#include "kernels/convolution/Contract.h"

#include <algorithm>

namespace memopt::cpu::convolution {
namespace {

constexpr int64_t kWindowsPerTile = 256;
constexpr int64_t kFiltersPerTile = 128;

class Convolution {
public:
  explicit Convolution(const Call &call)
      : threads(call.threads), form(call.launch),
        image(tensorAt(call, form.image)), filter(tensorAt(call, form.filter)),
        output(tensorAt(call, form.output)), width(form.channels / form.groups),
        filters(form.filters / form.groups), depth(form.taps * width),
        rows(form.batch * form.windows) {}

  void run() const {
    if (form.output == ConvolutionForm::kResult)
      threads.forEach(ceilDiv(rows, kWindowsPerTile), [&](int64_t tile) {
        computeOutput(tile * kWindowsPerTile);
      });
    else if (form.image == ConvolutionForm::kResult)
      threads.forEach(form.batch, [&](int64_t index) { computeImage(index); });
    else
      threads.forEach(form.groups * ceilDiv(filters, kFiltersPerTile),
                      [&](int64_t task) {
                        computeFilters(task % form.groups,
                                       task / form.groups * kFiltersPerTile);
                      });
  }

private:
  static const Tensor &tensorAt(const Call &call, int position) {
    return position == ConvolutionForm::kResult ? call.outputs[0]
                                                : call.inputs[position];
  }

  /// Rows count the windows of all images.
  Matrix readPatches(int64_t group, int64_t first, int64_t count) const {
    thread_local std::vector<float> tile;
    const Matrix patches = makeMatrix(tile, count, depth);
    for (int64_t row = first; row < first + count; ++row) {
      for (int64_t tap = 0; tap < form.taps; ++tap) {
        float *to = patches.row(row - first) + tap * width;
        const int64_t position = form.locate(row % form.windows, tap);
        const int64_t pixel = row / form.windows * form.positions + position;
        if (position < 0)
          std::fill_n(to, width, 0);
        else
          convert(image.at(pixel * form.channels + group * width), form.dtype,
                  1, to, DType::F32, width);
      }
    }
    return patches;
  }

  Matrix readFilters(int64_t group) const {
    thread_local std::vector<float> tile;
    return readMatrix(filter, group * filters * depth,
                      {nullptr, filters, depth, depth, 1}, tile);
  }

  Matrix readOutput(int64_t row, int64_t count, int64_t column,
                    int64_t columns) const {
    thread_local std::vector<float> tile;
    return readMatrix(output, row * form.filters + column,
                      {nullptr, count, columns, form.filters, 1}, tile);
  }

  void computeOutput(int64_t first) const {
    thread_local std::vector<float> tile;
    const int64_t count = std::min(kWindowsPerTile, rows - first);
    const Matrix result = makeMatrix(tile, count, filters);
    for (int64_t group = 0; group < form.groups; ++group) {
      multiply(readPatches(group, first, count),
               readFilters(group).transposed(), result, 1, 0);
      writeMatrix(result, output, first * form.filters + group * filters,
                  form.filters);
    }
  }

  void addPatches(const Matrix &patches, int64_t first,
                  const Matrix &sums) const {
    for (int64_t row = 0; row < patches.rows; ++row)
      for (int64_t tap = 0; tap < form.taps; ++tap)
        if (const int64_t at = form.locate(first + row, tap); at >= 0)
          std::transform(sums.row(at), sums.row(at) + width,
                         patches.row(row) + tap * width, sums.row(at),
                         std::plus());
  }

  void computeImage(int64_t index) const {
    thread_local std::vector<float> sumsTile;
    thread_local std::vector<float> patchesTile;
    const Matrix sums = makeMatrix(sumsTile, form.positions, width);
    for (int64_t group = 0; group < form.groups; ++group) {
      std::fill_n(sums.data, form.positions * width, 0);
      const Matrix weights = readFilters(group);
      for (int64_t first = 0; first < form.windows; first += kWindowsPerTile) {
        const int64_t count = std::min(kWindowsPerTile, form.windows - first);
        const Matrix patches = makeMatrix(patchesTile, count, depth);
        multiply(readOutput(index * form.windows + first, count,
                            group * filters, filters),
                 weights, patches, 1, 0);
        addPatches(patches, first, sums);
      }
      writeMatrix(sums, image,
                  index * form.positions * form.channels + group * width,
                  form.channels);
    }
  }

  void computeFilters(int64_t group, int64_t start) const {
    thread_local std::vector<float> tile;
    const int64_t column = group * filters + start;
    const Matrix sums =
        makeMatrix(tile, std::min(kFiltersPerTile, filters - start), depth);
    for (int64_t first = 0; first < rows; first += kWindowsPerTile) {
      const int64_t count = std::min(kWindowsPerTile, rows - first);
      multiply(readOutput(first, count, column, sums.rows).transposed(),
               readPatches(group, first, count), sums, 1, first == 0 ? 0 : 1);
    }
    writeMatrix(sums, filter, column * depth, depth);
  }

  ThreadPool &threads;
  ConvolutionForm form;
  const Tensor &image;
  const Tensor &filter;
  const Tensor &output;
  /// The channels and the filters of one group, and the size of one filter.
  int64_t width;
  int64_t filters;
  int64_t depth;
  int64_t rows;
};

} // namespace

void run(const Call &call) { Convolution(call).run(); }

} // namespace memopt::cpu::convolution
