#include "kernels/convolution/Contract.h"

#include "base/Error.h"

namespace memopt {

/// A list is stored as the attributes `name.0`, `name.1` and so on.
static int64_t listedAttribute(const Launch &launch, std::string_view name,
                               size_t index) {
  const int64_t value = integerAttribute(launch, concat(name, ".", index));
  requireForm(launch, value >= 0 && value <= INT32_MAX);
  return value;
}

void WindowForm::decode(const Launch &launch, const View &image,
                        const View &output, std::span<const int64_t> window) {
  const size_t rank = window.size();
  requireForm(launch, rank >= 1 && rank <= axes.size() &&
                          image.shape.size() == rank + 2 &&
                          output.shape.size() == rank + 2 &&
                          image.shape[0] == output.shape[0] && isDense(image) &&
                          isDense(output) && image.dtype == output.dtype &&
                          isFloat(image.dtype));
  batch = image.shape[0];
  channels = image.shape.back();
  dtype = image.dtype;
  for (size_t index = 0; index < rank; ++index) {
    Axis &axis = axes[axes.size() - rank + index];
    axis = {image.shape[index + 1],
            output.shape[index + 1],
            window[index],
            listedAttribute(launch, "strides", index),
            listedAttribute(launch, "dilations", index),
            listedAttribute(launch, "padding", index)};
    requireForm(launch, axis.taps > 0 && axis.stride > 0 && axis.dilation > 0);
    positions *= axis.size;
    windows *= axis.windows;
    taps = checkedProduct(taps, axis.taps);
  }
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

ConvolutionForm::ConvolutionForm(const Launch &launch)
    : groups(integerAttribute(launch, "groups")) {
  requireForm(launch, launch.inputs.size() == 2 && launch.outputs.size() == 1);
  if (launch.kernel == "transposed_convolution")
    std::swap(image, output);
  else if (launch.kernel == "filter_grad")
    std::swap(filter, output);
  const std::vector<const View *> views = viewsOf(launch);
  const std::span shape(views[filter]->shape);
  requireForm(launch, shape.size() >= 3);
  decode(launch, *views[image], *views[output],
         shape.subspan(1, shape.size() - 2));
  filters = shape[0];
  requireForm(launch, groups > 0 && filters % groups == 0 &&
                          checkedProduct(shape.back(), groups) == channels &&
                          views[output]->shape.back() == filters &&
                          views[filter]->dtype == dtype &&
                          isDense(*views[filter]));
}

PoolForm::PoolForm(const Launch &launch)
    : isGradient(launch.kernel == "pool_grad") {
  const auto &images = isGradient ? launch.outputs : launch.inputs;
  const auto &pooled = isGradient ? launch.inputs : launch.outputs;
  takesMaximum = pooled.size() == 2;
  requireForm(launch,
              images.size() == 1 && (pooled.size() == 1 || takesMaximum));
  std::vector<int64_t> window;
  while (window.size() + 2 < images[0]->shape.size())
    window.push_back(listedAttribute(launch, "window", window.size()));
  decode(launch, *images[0], *pooled[0], window);
  requireForm(launch, pooled[0]->shape.back() == channels &&
                          pooled.back()->shape == pooled[0]->shape &&
                          isDense(*pooled.back()));
}

} // namespace memopt
