#include "memopt/Support/Module.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace memopt {

int64_t getInteger(Operation *op, StringRef name) {
  const auto value = op->getAttrOfType<IntegerAttr>(name);
  return value ? value.getValue().getSExtValue() : 0;
}

double getSeconds(Operation *op, StringRef name) {
  return 1e-9 * static_cast<double>(getInteger(op, name));
}

void setInteger(Operation *op, StringRef name, int64_t value) {
  op->setAttr(name, Builder(op).getI64IntegerAttr(value));
}

StringRef getText(Operation *op, StringRef name) {
  const auto text = op->getAttrOfType<StringAttr>(name);
  return text ? text.getValue() : "";
}

void setText(Operation *op, StringRef name, StringRef text) {
  op->setAttr(name, Builder(op).getStringAttr(text));
}

SmallVector<StringRef> getTexts(Operation *op, StringRef name) {
  SmallVector<StringRef> texts;
  if (const auto list = op->getAttrOfType<ArrayAttr>(name))
    for (const Attribute item : list)
      if (const auto text = dyn_cast<StringAttr>(item))
        texts.push_back(text);
  return texts;
}

void appendText(Operation *op, StringRef name, StringRef text) {
  SmallVector<StringRef> texts = getTexts(op, name);
  texts.push_back(text);
  op->setAttr(name, Builder(op->getContext()).getStrArrayAttr(texts));
}

int64_t ranksOf(Operation *op) {
  while (!isa<ModuleOp>(op) && op->getParentOp())
    op = op->getParentOp();
  return std::max<int64_t>(getInteger(op, attributes::kRanks), 1);
}

StringRef labelOf(Operation *op) {
  const auto named = dyn_cast<NameLoc>(op->getLoc());
  return named ? named.getName().getValue() : "";
}

} // namespace memopt
