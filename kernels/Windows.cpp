#include "kernels/Windows.h"

#include <algorithm>

namespace memopt {

void WindowForm::decodeImages(const View &image, const View &output) {
  const int64_t rank = std::ssize(image.shape) - 2;
  require(rank >= 1 && rank <= std::ssize(axes) &&
              output.shape.size() == image.shape.size() &&
              image.shape[0] == output.shape[0] && isFloat(image.dtype) &&
              image.dtype == output.dtype,
          "takes and gives floats of [batch, position..., channel], with one "
          "to three axes of positions");
  batch = image.shape[0];
  channels = image.shape.back();
  dtype = image.dtype;
  for (int64_t index = 0; index < rank; ++index) {
    Axis &axis = axes.end()[index - rank];
    positions *= axis.size = image.shape[index + 1];
    windows *= axis.windows = output.shape[index + 1];
  }
}

void WindowForm::decodeWindows(const Launch &launch,
                               std::span<const int64_t> window) {
  const std::span own = std::span(axes).last(window.size());
  const auto read = [&](std::string_view name, int64_t Axis::*field,
                        int64_t least) {
    const Dimensions &list = listAttribute(launch, name);
    require(list.size() == own.size() && std::ranges::min(list) >= least &&
                std::ranges::max(list) <= INT32_MAX,
            "needs a stride, a dilation and a padding per axis");
    for (size_t index = 0; index < own.size(); ++index)
      own[index].*field = list[index];
  };
  read("strides", &Axis::stride, 1);
  read("dilations", &Axis::dilation, 1);
  read("padding", &Axis::padding, 0);
  for (size_t index = 0; index < own.size(); ++index)
    taps = checkedProduct(taps, own[index].taps = window[index]);
}

int64_t WindowForm::locate(int64_t window, int64_t tap) const {
  int64_t position = 0;
  int64_t inner = 1;
  for (size_t index = axes.size(); index-- > 0;) {
    const Axis &axis = axes[index];
    const int64_t at = window % axis.windows * axis.stride +
                       tap % axis.taps * axis.dilation - axis.padding;
    if (at < 0 || at >= axis.size)
      return -1;
    position += at * inner;
    inner *= axis.size;
    window /= axis.windows;
    tap /= axis.taps;
  }
  return position;
}

} // namespace memopt
