#include "memopt/Dialect/Exec/Ops.h"

#include "memopt/Dialect/Graph/Launches.h"

using namespace mlir;

#include "memopt/Dialect/Exec/Dialect.cpp.inc"

#define GET_OP_CLASSES
#include "memopt/Dialect/Exec/Ops.cpp.inc"

namespace memopt::exec {

void ExecDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "memopt/Dialect/Exec/Ops.cpp.inc"
      >();
}

StringRef categoryOf(graph::VariableOp variable) {
  const graph::VariableRole role = variable.getRole();
  return role == graph::VariableRole::Optimizer ||
                 role == graph::VariableRole::Control
             ? categories::kOptimizer
             : categories::kWeights;
}

BufferOp ViewOp::getStorage() {
  return getBuffer() ? getBuffer().getDefiningOp<BufferOp>() : nullptr;
}

LogicalResult ViewOp::verify() {
  if (getBuffer() && !getStorage())
    return emitOpError("must view the result of exec.buffer");
  SmallVector<int64_t> strides;
  int64_t offset = 0;
  const auto isNegative = [](int64_t value) { return value < 0; };
  if (failed(getType().getStridesAndOffset(strides, offset)) || offset < 0 ||
      getStep() < 0 || getRankStep() < 0 || llvm::any_of(strides, isNegative))
    return emitOpError("needs static strides that are not negative");
  if (!isStorable(RankedTensorType::get(getType().getShape(),
                                        getType().getElementType())))
    return emitOpError("needs a shape that is not empty and a storable type");
  return success();
}

static LogicalResult verifyViews(Operation *op, ValueRange stored) {
  for (const Value operand : op->getOperands())
    if (!operand.getDefiningOp<ViewOp>())
      return op->emitOpError("takes only results of exec.view");
  for (const Value view : stored)
    if (!storageOf(view))
      return op->emitOpError("needs a buffer where it has the index sequence");
  return success();
}

LogicalResult InputOp::verify() { return verifyViews(*this, getView()); }

LogicalResult OutputOp::verify() { return verifyViews(*this, getView()); }

void LaunchOp::describeAs(const Launch &launch) {
  mlir::Builder b(getContext());
  SmallVector<StringRef> names;
  for (const View *view : viewsOf(launch))
    names.push_back(view->operand);
  setNamesAttr(b.getStrArrayAttr(names));
  NamedAttrList options;
  for (const auto &each : launch.attributes) {
    if (each->kind == AttributeKind::Integer)
      options.set(each->name, b.getI64IntegerAttr(each->integer));
    else if (each->kind == AttributeKind::Real)
      options.set(each->name, b.getF64FloatAttr(each->real));
    else if (each->kind == AttributeKind::Integers)
      options.set(each->name, b.getDenseI64ArrayAttr(each->integers));
    else if (each->integer != 0)
      options.set(each->name, b.getUnitAttr());
  }
  setOptionsAttr(options.getDictionary(getContext()));
}

Launch LaunchOp::describe() {
  Launch launch;
  launch.kernel = getKernel().str();
  const size_t inputs = getInputs().size();
  for (size_t index = 0; index < inputs + getOutputs().size(); ++index) {
    View &view = *(index < inputs ? launch.inputs : launch.outputs)
                      .emplace_back(new View);
    if (const ArrayAttr names = getNamesAttr())
      view.operand = cast<StringAttr>(names[index]).str();
  }
  for (const NamedAttribute option : getOptions())
    launch.attributes.push_back(
        graph::toLaunchAttribute(option.getName(), option.getValue()));
  // In MLIR a flag that is not set is absent.
  for (const auto &[name, kind] : kernels::contractOf(launch.kernel).attributes)
    if (kind == AttributeKind::Flag && !findAttribute(launch, name))
      launch.attributes.emplace_back(
          new format::AttributeT{.name = std::string(name), .kind = kind});
  return launch;
}

Value LaunchOp::findInput(StringRef name) {
  if (const ArrayAttr names = getNamesAttr())
    for (const auto [own, input] :
         llvm::zip(names.getAsValueRange<StringAttr>(), getInputs()))
      if (own == name)
        return input;
  return nullptr;
}

LogicalResult LaunchOp::verify() {
  if (const ArrayAttr names = getNamesAttr();
      names && names.size() != getInputs().size() + getOutputs().size())
    return emitOpError("needs a name for each input and output");
  return verifyViews(*this, getOperands().drop_front(getInputs().size()));
}

} // namespace memopt::exec
