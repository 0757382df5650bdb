#include "memopt/Dialect/Graph/Launches.h"

using namespace mlir;

namespace memopt::graph {

std::pair<Shape, Shape> findAxes(Value value, const Layout &layout,
                                 bool byPosition) {
  if (std::optional<Shape> strides =
          byPosition ? std::nullopt : layout.strides())
    return {Shape(shapeOf(value)), std::move(*strides)};
  std::pair<Shape, Shape> axes;
  for (const Factor &factor : layout.flatten()) {
    axes.first.push_back(factor.size);
    axes.second.push_back(factor.stride);
  }
  return axes;
}

std::unique_ptr<format::AttributeT> toLaunchAttribute(StringRef name,
                                                      Attribute value) {
  auto attribute = std::make_unique<format::AttributeT>();
  attribute->name = name;
  if (const auto list = dyn_cast<DenseI64ArrayAttr>(value)) {
    attribute->kind = AttributeKind::Integers;
    attribute->integers = list.asArrayRef();
  } else if (const auto real = dyn_cast<FloatAttr>(value)) {
    attribute->kind = AttributeKind::Real;
    attribute->real = real.getValueAsDouble();
  } else if (const auto integer = dyn_cast<IntegerAttr>(value)) {
    attribute->integer = integer.getValue().getSExtValue();
  } else {
    attribute->kind = AttributeKind::Flag;
    attribute->integer = 1;
  }
  return attribute;
}

Launch describeLaunch(Kernel kernel, function_ref<Layout(Value)> findLayout) {
  const kernels::Contract &contract =
      kernels::contractOf(kernel->getName().stripDialect());
  Launch launch;
  launch.kernel = std::string(contract.name);
  const auto add = [&](auto &views, std::string_view name, ValueRange values) {
    for (const Value value : values) {
      const Layout layout = findLayout(value);
      const auto [shape, strides] =
          findAxes(value, layout, isa<FusedOp>(kernel));
      views.emplace_back(new View{
          .buffer = layout.root.getDefiningOp<IotaOp>() ? kSequence : 0,
          .dtype = toDType(elementOf(value)).value_or(DType::F32),
          .shape = {shape.begin(), shape.end()},
          .strides = {strides.begin(), strides.end()},
          .operand = std::string(name)});
    }
  };
  for (const auto [position, input] : llvm::enumerate(contract.inputs))
    add(launch.inputs, input.name, kernel.getInputGroup(position));
  for (const auto [position, output] : llvm::enumerate(contract.outputs))
    add(launch.outputs, output.name, kernel.getOutputGroup(position));
  for (const auto &[name, kind] : contract.attributes) {
    const std::optional<Attribute> value = kernel->getInherentAttr(name);
    require(value.has_value(), "lacks its contract's attribute '", name, "'");
    // ODS may leave out a default of zero.
    launch.attributes.push_back(
        value.value_or(nullptr)
            ? toLaunchAttribute(name, value.value_or(nullptr))
            : std::make_unique<format::AttributeT>(
                  format::AttributeT{.name = std::string(name), .kind = kind}));
  }
  return launch;
}

LogicalResult verifyContract(Operation *kernel) {
  try {
    const Launch launch = describeLaunch(cast<Kernel>(kernel), Layout::dense);
    kernels::contractOf(launch.kernel).checkShapes(launch);
    return success();
  } catch (const Error &error) {
    return kernel->emitOpError(error.what());
  }
}

} // namespace memopt::graph
