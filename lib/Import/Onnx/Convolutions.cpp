#include "Images.h"

using namespace mlir;

namespace memopt::import {
namespace {

/// Checks that the weights suit the image, and gives the number of groups.
int64_t checkGroups(const Node &n, bool isTransposed) {
  const ArrayRef<int64_t> image = shapeOf(imageInput(n, 3, 5));
  const ArrayRef<int64_t> weights = shapeOf(n.floatInput(1));
  const int64_t groups = n.integer("group", 1);
  if (weights.size() != image.size() || groups <= 0 ||
      weights[0] % groups != 0 ||
      image[1] !=
          (isTransposed ? weights[0] : checkedProduct(weights[1], groups)))
    fail("weights of shape ", describeShape(weights), " in ", groups,
         " groups do not suit an input of shape ", describeShape(image));
  return groups;
}

Value lowerConv(const Node &n) {
  graph::Builder &b = n.b;
  const int64_t groups = checkGroups(n, /*isTransposed=*/false);
  const ArrayRef<int64_t> weights = shapeOf(n.input(1));
  Windows windows(n, weights.drop_front(2));
  const Shape shape = windows.place(weights[0]);
  Value image = toChannelsLast(b, n.input(0));
  // cuDNN's fast kernels pad both ends alike, by less than a window.
  for (int64_t axis = 0; axis < windows.rank(); ++axis)
    if (windows.before[axis] != windows.after[axis] ||
        windows.before[axis] >= windows.reach(axis))
      image = b.pad(image, axis + 1, std::exchange(windows.before[axis], 0),
                    windows.after[axis], 0);
  const Value filter = toChannelsLast(b, n.input(1));
  return toChannelsSecond(
      b, b.make<graph::ConvolutionOp>(
             typeOf(image).clone(shape), image, filter,
             n.hasInput(2) ? vectorInput(n, 2, weights[0]) : nullptr,
             windows.strides, windows.dilations, windows.before, groups));
}

Value lowerConvTranspose(const Node &n) {
  graph::Builder &b = n.b;
  const int64_t groups = checkGroups(n, /*isTransposed=*/true);
  const ArrayRef<int64_t> weights = shapeOf(n.input(1));
  Windows windows(n, weights.drop_front(2));
  const Shape extra = windows.list("output_padding", 0);
  Shape shape = {shapeOf(n.input(0))[0]};
  // The op pads both ends alike. Other amounts are applied to its result.
  Shape padding(windows.rank());
  Shape front(windows.rank());
  Shape back(windows.rank());
  for (int64_t axis = 0; axis < windows.rank(); ++axis) {
    const int64_t stride = windows.strides[axis];
    const int64_t full =
        (windows.sizes[axis] - 1) * stride + windows.reach(axis);
    if (n.attribute("output_shape")) {
      const int64_t total =
          full + extra[axis] - windows.list("output_shape", 1)[axis];
      windows.sharePadding(axis, std::max<int64_t>(total, 0));
      windows.after[axis] += std::min<int64_t>(total, 0);
    } else if (windows.keepsSize()) {
      windows.sharePadding(axis,
                           full + extra[axis] - windows.sizes[axis] * stride);
    }
    const int64_t before = windows.before[axis];
    const int64_t beyond = extra[axis] - windows.after[axis];
    if (before >= 0 && before < windows.reach(axis) && beyond + before >= 0 &&
        beyond + before < stride && full - before + beyond > 0) {
      padding[axis] = before;
      shape.push_back(full - before + beyond);
    } else {
      front[axis] = -before;
      back[axis] = beyond;
      shape.push_back(full);
    }
  }
  shape.push_back(checkedProduct(weights[1], groups));
  const bool isWhole = llvm::all_of(llvm::concat<int64_t>(front, back),
                                    [](int64_t added) { return added <= 0; });
  const Value bias = n.hasInput(2) ? vectorInput(n, 2, shape.back()) : nullptr;
  const Value input = toChannelsLast(b, n.input(0));
  const Value filter = toChannelsLast(b, n.input(1));
  Value image = b.make<graph::TransposedConvolutionOp>(
      typeOf(input).clone(shape), input, filter, isWhole ? bias : nullptr,
      windows.strides, windows.dilations, padding, groups);
  for (int64_t axis = 0; axis < windows.rank(); ++axis)
    image = padOrCrop(b, image, axis + 1, front[axis], back[axis]);
  return toChannelsSecond(b, bias && !isWhole ? b.add(image, bias) : image);
}

} // namespace

void addConvolutionLowerings(Lowerings &to) {
  to["Conv"] = lowerConv;
  to["ConvTranspose"] = lowerConvTranspose;
}

} // namespace memopt::import
