#include "Logits.h"

using namespace mlir;

namespace memopt {

using namespace graph;

void findProducts(Value logits, int64_t count,
                  llvm::SetVector<Operation *> &products) {
  llvm::SetVector<Value> pending;
  pending.insert(sourceOf(logits));
  for (size_t index = 0; index < pending.size(); ++index) {
    const Value value = pending[index];
    auto product = value.getDefiningOp<MatmulOp>();
    if (countOf(value) != count)
      continue;
    if (product && widens(product) &&
        (products.empty() ||
         shapeOf(product) == shapeOf(products[0]->getResult(0)))) {
      products.insert(product);
      if (product.hasAddend())
        pending.insert(sourceOf(product.getBias()));
    } else if (auto map = value.getDefiningOp<MapOp>()) {
      for (const Value input : map.getInputs())
        pending.insert(sourceOf(input));
    }
  }
}

} // namespace memopt
