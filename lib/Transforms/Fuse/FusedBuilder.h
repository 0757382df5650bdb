#ifndef MEMOPT_TRANSFORMS_FUSE_FUSEDBUILDER_H
#define MEMOPT_TRANSFORMS_FUSE_FUSEDBUILDER_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// Collects the operands, the body and the results of one fused op.
class FusedBuilder {
public:
  FusedBuilder(mlir::MLIRContext *context, int64_t rows, int64_t columns);

  /// The body's argument for an operand. Those that read alike share one.
  mlir::Value argumentFor(mlir::Value operand);
  void addResult(mlir::Value scalar, mlir::Type type);
  graph::FusedOp finish(graph::Builder &outer, int64_t parts);

  int64_t rows;
  int64_t columns;
  /// Inserts at the end of the body.
  mlir::OpBuilder b;

private:
  std::unique_ptr<mlir::Block> body;
  llvm::SmallVector<mlir::Value> inputs;
  llvm::SmallVector<mlir::Value> yielded;
  llvm::SmallVector<mlir::Type> types;
};

} // namespace memopt

#endif
