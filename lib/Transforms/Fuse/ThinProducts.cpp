#include "ThinProducts.h"

using namespace mlir;

namespace memopt {

using namespace graph;

bool isPlainProduct(MatmulOp product) {
  return product && rankOf(product) == 2 && !product.getBias() &&
         !product.getFp8();
}

static bool isThinWork(Operation *op) {
  constexpr int64_t kWidest = 256;
  return isa<MapOp, MatmulOp, ConcatOp>(op) && rankOf(op->getResult(0)) == 2 &&
         *llvm::min_element(shapeOf(op->getResult(0))) <= kWidest;
}

bool sinkReaders(ArrayRef<Operation *> early, Operation *last) {
  constexpr size_t kMostOps = 32;
  SetVector<Operation *> found(early.begin(), early.end());
  for (size_t index = 0; index < found.size(); ++index) {
    for (Operation *user : found[index]->getUsers()) {
      if (last->isBeforeInBlock(user))
        continue;
      if (user == last || found.size() == kMostOps ||
          !(isa<ViewLike>(user) || isThinWork(user)))
        return false;
      found.insert(user);
    }
  }
  auto readers = llvm::to_vector(found.getArrayRef().drop_front(early.size()));
  llvm::sort(readers, [](Operation *lhs, Operation *rhs) {
    return rhs->isBeforeInBlock(lhs);
  });
  for (Operation *reader : readers)
    reader->moveAfter(last);
  return true;
}

} // namespace memopt
