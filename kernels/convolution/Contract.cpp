#include "kernels/convolution/Contract.h"

namespace memopt {

ConvolutionForm::ConvolutionForm(const Launch &launch)
    : groups(integerAttribute(launch, "groups")) {
  if (launch.kernel == "transposed_convolution")
    std::swap(image, output);
  else if (launch.kernel == "filter_grad")
    std::swap(filter, output);
  const std::vector<const View *> views = viewsOf(launch);
  decodeImages(*views[image], *views[output]);
  const std::span shape(views[filter]->shape);
  require(shape.size() == views[image]->shape.size() && groups > 0 &&
              shape[0] % groups == 0 &&
              checkedProduct(shape.back(), groups) == channels &&
              views[output]->shape.back() == shape[0] &&
              views[filter]->dtype == dtype,
          "needs a filter of [output channel, position..., input channel of "
          "the group]");
  filters = shape[0];
  decodeWindows(launch, shape.subspan(1, shape.size() - 2));
  for (const Axis &axis : axes) {
    const int64_t room = axis.size + 2 * axis.padding -
                         checkedProduct(axis.taps - 1, axis.dilation) - 1;
    require(room >= 0 && axis.windows == room / axis.stride + 1,
            "needs one output position per window that fits");
  }
}

} // namespace memopt

namespace memopt::kernels::convolution {
namespace {

void amendWork(const Launch &launch, Work &work) {
  const ConvolutionForm form(launch);
  work.flops = realProduct(2, form.batch, form.windows, form.taps, form.filters,
                           form.channels / form.groups);
}

Contract declare(std::string_view name, std::string_view secondInput) {
  using enum AttributeKind;
  return {.name = name,
          .inputs = {{"input"}, {secondInput}},
          .outputs = {{"result"}},
          .attributes = {{"strides", Integers},
                         {"dilations", Integers},
                         {"padding", Integers},
                         {"groups", Integer}},
          .checkShapes = decode<ConvolutionForm>,
          .checkLaunch = requireDense,
          .amendWork = amendWork};
}

} // namespace

std::vector<Contract> listContracts() {
  return {declare("convolution", "filter"),
          declare("transposed_convolution", "filter"),
          declare("filter_grad", "output_grad")};
}

} // namespace memopt::kernels::convolution
