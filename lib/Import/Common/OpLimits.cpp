#include "OpLimits.h"

#include "base/Error.h"
#include "memopt/Dialect/Graph/Ops.h"
#include "memopt/Support/Limits.h"

using namespace mlir;

namespace memopt::import {

void checkShape(ArrayRef<int64_t> shape) {
  if (std::ssize(shape) > limits::kRank)
    fail("a tensor has ", shape.size(), " axes, and the limit is ",
         limits::kRank);
  // An empty tensor's other sizes are multiplied too.
  const Shape sizes =
      llvm::filter_to_vector<4>(shape, [](int64_t size) { return size != 0; });
  if (countElements(sizes) > limits::kTensorElements)
    fail("a tensor of shape ", describeShape(shape),
         " has more elements than the limit of ", limits::kTensorElements);
}

void OpLimits::notifyOperationInserted(Operation *op,
                                       OpBuilder::InsertPoint /*previous*/) {
  if (++opsOfNode > limits::kOpsPerNode)
    fail("it needs more ops than the limit of ", limits::kOpsPerNode);
  if (++ops > limits::kOps)
    fail("the model needs more ops than the limit of ", limits::kOps);
  for (const Value result : op->getResults()) {
    checkShape(shapeOf(result));
    if (countOf(result) == 0)
      fail("it needs a tensor of shape ", describeShape(shapeOf(result)),
           ", which is empty");
  }
  if (auto constant = dyn_cast<graph::ConstantOp>(op);
      constant && !constant.getValue().isSplat())
    constantElements += countOf(constant);
  if (constantElements > limits::kAllFoldedElements)
    fail("the model's constants have more elements than the limit of ",
         limits::kAllFoldedElements);
  int64_t views = 0;
  for (; isa<graph::ViewLike>(op); op = op->getOperand(0).getDefiningOp())
    if (++views > limits::kChain)
      fail("it ends a chain of more views than the limit of ", limits::kChain);
}

} // namespace memopt::import
