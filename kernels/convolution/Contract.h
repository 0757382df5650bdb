#ifndef MEMOPT_KERNELS_CONVOLUTION_CONTRACT_H
#define MEMOPT_KERNELS_CONVOLUTION_CONTRACT_H

#include "kernels/Contract.h"

#include <array>
#include <span>

namespace memopt {

/// Windows that slide over a dense image of [batch, position..., channel]. Each
/// gives one position of the output.
struct WindowForm {
  struct Axis {
    int64_t size = 1;
    int64_t windows = 1;
    int64_t taps = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t padding = 0;
  };

  /// The position in one image that a tap of a window reads; -1 in the padding.
  int64_t locate(int64_t window, int64_t tap) const;

  /// An image with fewer axes has the last of these.
  std::array<Axis, 3> axes;
  int64_t batch = 0;
  int64_t channels = 0;
  /// Over all axes.
  int64_t positions = 1;
  int64_t windows = 1;
  int64_t taps = 1;
  DType dtype = DType::F32;

protected:
  void decode(const Launch &launch, const View &image, const View &output,
              std::span<const int64_t> window);
};

/// A convolution, or the gradient of its image or of its filter.
struct ConvolutionForm : WindowForm {
  explicit ConvolutionForm(const Launch &launch);

  /// The position of the view that the launch writes.
  static constexpr int kResult = 2;

  /// Positions among the launch's views.
  int image = 0;
  int filter = 1;
  int output = kResult;
  int64_t filters = 0;
  int64_t groups = 0;
};

/// A pool or its gradient. The choices, if any, are the second output of the
/// one and the second input of the other.
struct PoolForm : WindowForm {
  explicit PoolForm(const Launch &launch);

  bool isGradient = false;
  bool takesMaximum = false;
};

} // namespace memopt

#endif
