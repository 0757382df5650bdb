#include "memopt/Dialect/Graph/Builder.h"

#include <numeric>

using namespace mlir;

namespace memopt::graph {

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
  return success();
}

static LogicalResult verifyUse(Operation *op, FlatSymbolRefAttr name,
                               Value value, SymbolTableCollection &symbols,
                               bool anyElement = false) {
  auto variable = symbols.lookupNearestSymbolFrom<VariableOp>(op, name);
  if (!variable)
    return op->emitOpError() << name << " is not a variable";
  if (anyElement ? variable.getType().getShape() != shapeOf(value)
                 : variable.getType() != value.getType())
    return op->emitOpError() << name << " has type " << variable.getType();
  return success();
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getResult(), symbols);
}

LogicalResult AssignOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getValue(), symbols);
}

LogicalResult GradientOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyUse(*this, getVariableAttr(), getValue(), symbols,
                   /*anyElement=*/true);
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
