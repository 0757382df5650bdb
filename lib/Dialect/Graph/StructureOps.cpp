#include "memopt/Dialect/Graph/Builder.h"

#include "base/Error.h"
#include "memopt/Support/Module.h"

#include <numeric>

using namespace mlir;

namespace memopt::graph {

void VariableOp::build(OpBuilder &b, OperationState &state, StringRef name,
                       VariableRole role, Type type) {
  auto &properties = state.getOrAddProperties<Properties>();
  properties.sym_name = b.getStringAttr(name);
  properties.role = VariableRoleAttr::get(b.getContext(), role);
  properties.type = TypeAttr::get(type);
}

RankedTensorType VariableOp::getWholeType() {
  return getType().clone(getWhole().value_or(getType().getShape()));
}

int64_t VariableOp::countValues() {
  return productOf(getMatrix().value_or(getWholeType().getShape()));
}

LogicalResult VariableOp::verify() {
  const std::optional<ElementsAttr> value = getValue();
  if (value.has_value() != (getRole() == VariableRole::Constant))
    return emitOpError("has a value exactly if it is a constant");
  if (value &&
      (!isa<DenseElementsAttr>(*value) || value->getType() != getType()))
    return emitOpError("needs a dense value of its own type");
  const std::optional<Type> stored = getStored();
  if (getFile() && !(getOffset() && stored && toDType(*stored)))
    return emitOpError("needs an offset and a stored type with its file");
  if (getRole() == VariableRole::Trained && !getType().getElementType().isF32())
    return emitOpError("must be f32 to be trained");
  if (const std::optional<ArrayRef<int64_t>> whole = getWhole();
      whole &&
      (llvm::any_of(*whole, [](int64_t size) { return size <= 0; }) ||
       !isStorable(getWholeType()) || getType().getRank() != 1 ||
       ceilDiv(productOf(*whole), ranksOf(*this)) > getType().getNumElements()))
    return emitOpError("must be a vector that holds a rank's run of its whole");
  const std::optional<Encoding> encoding = getEncoding();
  const std::optional<ArrayRef<int64_t>> matrix = getMatrix();
  if (encoding.has_value() != matrix.has_value())
    return emitOpError("has a matrix exactly if it has an encoding");
  if (encoding && matrix &&
      (getRole() != VariableRole::Frozen ||
       getWholeType() !=
           getEncodedType(getContext(), *encoding, *matrix, getGrouping())))
    return emitOpError("must be frozen, and hold the bytes of its encoding");
  return success();
}

static LogicalResult verifyUse(Operation *op, FlatSymbolRefAttr name,
                               Value value, SymbolTableCollection &symbols) {
  auto variable = symbols.lookupNearestSymbolFrom<VariableOp>(op, name);
  if (!variable)
    return op->emitOpError() << name << " is not a variable";
  if (auto gradient = dyn_cast<GradientOp>(op);
      gradient ? !gradient.getShare() &&
                     variable.getType().getShape() != shapeOf(value)
               : variable.getType() != value.getType())
    return op->emitOpError() << name << " has type " << variable.getType();
  return success();
}

LogicalResult AdapterOp::verifySymbolUses(SymbolTableCollection &symbols) {
  for (const FlatSymbolRefAttr name :
       {getWeightAttr(), getDownAttr(), getUpAttr()})
    if (!symbols.lookupNearestSymbolFrom<VariableOp>(*this, name))
      return emitOpError() << name << " is not a variable";
  return success();
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getResult(), symbols);
}

LogicalResult AssignOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getValue(), symbols);
}

LogicalResult GradientOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getValue(), symbols);
}

LogicalResult ConstantOp::verify() {
  if (!isa<DenseElementsAttr>(getValue()))
    return emitOpError("needs dense elements");
  return success();
}

std::optional<Numbers>
ConstantOp::evaluate(ArrayRef<const Numbers *> /*none*/) {
  return readElements(cast<DenseElementsAttr>(getValue()));
}

LogicalResult IotaOp::verify() {
  if (!elementOf(getResult()).isSignlessInteger(64))
    return emitOpError("gives i64");
  return success();
}

std::optional<Numbers> IotaOp::evaluate(ArrayRef<const Numbers *> /*none*/) {
  Numbers numbers(countOf(getResult()));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

} // namespace memopt::graph
