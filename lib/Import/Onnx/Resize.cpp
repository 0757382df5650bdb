// Resize, one axis at a time, with indices and weights made at compile time.

#include "Decompositions.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

enum class Filter : uint8_t { Nearest, Linear, Cubic };
enum class Mapping : uint8_t {
  HalfPixel,
  Symmetric,
  PyTorch,
  Corners,
  Asymmetric,
  Crop,
  TfNearest
};

struct Stretch {
  int64_t axis = 0;
  int64_t from = 0;
  int64_t to = 0;
  double scale = 1;
  /// The part of the axis that a crop keeps.
  double start = 0;
  double end = 1;
};

/// Import takes an unmarked initializer of floats for a weight, but not here.
Numbers readSetting(const Node &n, int index) {
  if (!n.hasInput(index))
    return {};
  for (const onnx::TensorProto &tensor : n.scope.file.graph().initializer())
    if (tensor.name() == n.proto.input(index))
      return n.scope.file.read(tensor);
  return n.constantInput(index);
}

class Resizer {
public:
  explicit Resizer(const Node &n)
      : n(n), b(n.b), isOld(n.opset() < 11),
        filter(static_cast<Filter>(
            n.choice("mode", {"nearest", "linear", "cubic"}))),
        mapping(isOld
                    ? Mapping::Asymmetric
                    : static_cast<Mapping>(n.choice(
                          "coordinate_transformation_mode",
                          {"half_pixel", "half_pixel_symmetric",
                           "pytorch_half_pixel", "align_corners", "asymmetric",
                           "tf_crop_and_resize", "tf_half_pixel_for_nn"}))) {}

  Value build() const {
    Value result = filter == Filter::Nearest ? n.input(0) : n.floatInput(0);
    for (const Stretch &stretch : listStretches())
      if (stretch.scale != 1 || stretch.start != 0 || stretch.end != 1)
        result = resizeAxis(result, stretch);
    return result;
  }

private:
  std::vector<Stretch> listStretches() const {
    const ArrayRef<int64_t> shape = shapeOf(n.input(0));
    const Shape axes = n.attribute("axes") ? n.axes(4, std::ssize(shape))
                                           : axesUpTo(std::ssize(shape));
    const Shape sizes = n.hasInput(3) ? n.integersInput(3) : Shape();
    Numbers scales = readSetting(n, isOld ? 1 : 2);
    if (const onnx::AttributeProto *listed = n.attribute("scales"))
      scales.assign(listed->floats().begin(), listed->floats().end());
    const Numbers crop =
        mapping == Mapping::Crop ? readSetting(n, 1) : Numbers();
    if (axes.empty() ||
        (sizes.empty() ? scales.size() : sizes.size()) != axes.size() ||
        (!crop.empty() && crop.size() != 2 * axes.size()))
      fail("it needs a size or a scale for each axis, and two bounds to crop");
    if (!sizes.empty()) {
      scales.clear();
      for (const auto [axis, size] : llvm::zip(axes, sizes))
        scales.push_back(static_cast<double>(size) /
                         static_cast<double>(shape[axis]));
      if (const size_t policy =
              n.choice("keep_aspect_ratio_policy",
                       {"stretch", "not_larger", "not_smaller"}))
        scales.assign(axes.size(), policy == 1 ? std::ranges::min(scales)
                                               : std::ranges::max(scales));
    }

    std::vector<Stretch> stretches;
    for (const auto [index, axis] : llvm::enumerate(axes)) {
      const auto scale = static_cast<double>(scales[index]);
      const double length =
          scale * static_cast<double>(shape[axis]) + (sizes.empty() ? 0 : 0.5);
      if (!(length >= 1 && length <= limits::kFoldedElements))
        fail("it cannot scale axis ", axis, " of size ", shape[axis], " by ",
             scale);
      stretches.push_back(
          {axis, shape[axis], static_cast<int64_t>(length), scale});
      if (!crop.empty()) {
        stretches.back().start = static_cast<double>(crop[index]);
        stretches.back().end = static_cast<double>(crop[index + axes.size()]);
      }
    }
    return stretches;
  }

  /// Where a position of the result lies in the input.
  double locate(const Stretch &s, int64_t position) const {
    const auto x = static_cast<double>(position);
    const auto from = static_cast<double>(s.from);
    const double to = s.scale * from;
    const double centred = (x + 0.5) / s.scale - 0.5;
    switch (mapping) {
    case Mapping::HalfPixel:
      return centred;
    case Mapping::Symmetric:
      return centred + from / 2 * (1 - static_cast<double>(s.to) / to);
    case Mapping::PyTorch:
      return s.to > 1 ? centred : 0;
    case Mapping::Corners:
      return s.to > 1 ? x * (from - 1) / (to - 1) : 0;
    case Mapping::Asymmetric:
      return x / s.scale;
    case Mapping::TfNearest:
      return centred + 0.5;
    case Mapping::Crop:
      break;
    }
    const double span = (s.end - s.start) * (from - 1);
    return s.start * (from - 1) + (s.to > 1 ? x * span / (to - 1) : span / 2);
  }

  double findNearest(double x) const {
    const std::array choices = {std::ceil(x - 0.5), std::floor(x + 0.5),
                                std::floor(x), std::ceil(x)};
    return isOld ? std::floor(x)
                 : choices.at(n.choice("nearest_mode",
                                       {"round_prefer_floor",
                                        "round_prefer_ceil", "floor", "ceil"}));
  }

  /// The cubic filter is that of Keys (1981).
  double weigh(double distance) const {
    if (filter == Filter::Linear)
      return std::max(1 - distance, 0.0);
    const double a = n.real("cubic_coeff_a", -0.75);
    if (distance <= 1)
      return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
    return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4)
                        : 0;
  }

  Value interpolate(Value input, const Stretch &s,
                    const std::vector<double> &places) const {
    // Against aliasing, the filter widens as the axis shrinks.
    const double density =
        n.integer("antialias", 0) ? std::min(s.scale, 1.0) : 1;
    const auto reach = static_cast<int64_t>(
        std::ceil((filter == Filter::Cubic ? 2 : 1) / density));
    if (2 * reach > limits::kAllFoldedElements / 8 / s.to)
      fail("its filter for axis ", s.axis, " is too large to fold");
    Numbers indices;
    Numbers weights;
    for (const double x : places) {
      Number total = 0;
      for (int64_t tap = 1 - reach; tap <= reach; ++tap) {
        const double at = std::floor(x) + static_cast<double>(tap);
        indices.push_back(std::clamp<Number>(at, 0, s.from - 1));
        const bool counts =
            indices.back() == at || !n.integer("exclude_outside", 0);
        weights.push_back(counts ? weigh(std::abs(at - x) * density) : 0);
        total += weights.back();
      }
      for (Number &weight : MutableArrayRef(weights).take_back(2 * reach))
        weight /= total == 0 ? 1 : total;
    }
    Shape taps = {s.to, 2 * reach};
    const Value gathered =
        b.gather(input, b.constant(indices, taps, b.getI64Type()), s.axis);
    taps.append(rankOf(input) - s.axis - 1, 1);
    const Value terms =
        b.mul(gathered, b.constant(weights, taps, b.getF32Type()));
    Shape shape(shapeOf(input));
    shape[s.axis] = s.to;
    return b.reshape(b.reduce(Reduction::Sum, terms, s.axis + 1), shape);
  }

  Value resizeAxis(Value input, const Stretch &s) const {
    std::vector<double> places;
    Numbers nearest;
    Numbers isInside;
    for (int64_t position = 0; position < s.to; ++position) {
      const double x = places.emplace_back(locate(s, position));
      if (!std::isfinite(x))
        fail("its bounds are not finite");
      nearest.push_back(std::clamp<Number>(findNearest(x), 0, s.from - 1));
      isInside.push_back(x >= 0 && x <= static_cast<double>(s.from - 1));
    }
    const Value result =
        filter == Filter::Nearest
            ? b.gather(input, b.constant(nearest, s.to, b.getI64Type()), s.axis)
            : interpolate(input, s, places);
    if (mapping != Mapping::Crop)
      return result;
    Shape line(rankOf(input) - s.axis, 1);
    line[0] = s.to;
    return n.map(
        Function::Select,
        {b.constant(isInside, line, b.getI1Type()), result,
         b.splat(n.real("extrapolation_value", 0), {}, elementOf(input))});
  }

  const Node &n;
  graph::Builder &b;
  /// Before opset 11 there were only scales.
  bool isOld;
  Filter filter;
  Mapping mapping;
};

} // namespace

void addResizeLowerings(Lowerings &to) {
  to["Resize"] = [](const Node &n) { return Resizer(n).build(); };
  to["Upsample"] = to["Resize"];
}

} // namespace memopt::import
