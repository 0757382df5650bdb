#ifndef MEMOPT_IMPORT_COMMON_OPLIMITS_H
#define MEMOPT_IMPORT_COMMON_OPLIMITS_H

#include "mlir/IR/Builders.h"

namespace memopt::import {

/// Fails for too many axes, a negative size or too many elements.
void checkShape(llvm::ArrayRef<int64_t> shape);

/// Throws Error from the builder as soon as an op passes a limit. So lowerings
/// can trust the sizes of all values, also of those that they have just made.
class OpLimits : public mlir::OpBuilder::Listener {
public:
  void startNode() { opsOfNode = 0; }

  void notifyOperationInserted(mlir::Operation *op,
                               mlir::OpBuilder::InsertPoint previous) override;

private:
  int64_t ops = 0;
  int64_t opsOfNode = 0;
  int64_t constantElements = 0;
};

} // namespace memopt::import

#endif
