#include "Routers.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace memopt {

using namespace graph;

DenseSet<Operation *> findRouters(EntryOp entry) {
  llvm::SetVector<Value> reached;
  for (ExpertMatmulOp product : entry.getOps<ExpertMatmulOp>())
    reached.insert(product.getChoices());
  DenseSet<Operation *> routers;
  for (size_t index = 0; index < reached.size(); ++index) {
    Operation *op = reached[index].getDefiningOp();
    if (isa_and_nonnull<MatmulOp, ExpertMatmulOp>(op))
      routers.insert(op);
    else if (op)
      reached.insert_range(op->getOperands());
  }
  return routers;
}

} // namespace memopt
