#ifndef MEMOPT_KERNELS_WINDOWS_H
#define MEMOPT_KERNELS_WINDOWS_H

// What convolutions and pools share.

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
  void decodeImages(const View &image, const View &output);
  /// Follows that, with the taps along each of their axes of positions.
  void decodeWindows(const Launch &launch, std::span<const int64_t> window);
};

} // namespace memopt

#endif
