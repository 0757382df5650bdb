#ifndef MEMOPT_DIALECT_EXEC_OPS_H
#define MEMOPT_DIALECT_EXEC_OPS_H

#include "format/Program.h"
#include "memopt/Dialect/Graph/Ops.h"

#include "memopt/Dialect/Exec/Dialect.h.inc"

#define GET_OP_CLASSES
#include "memopt/Dialect/Exec/Ops.h.inc"

namespace memopt::exec {

/// The rows of the memory table that buffers fall in.
namespace categories {
constexpr llvm::StringLiteral kWeights = "weights";
constexpr llvm::StringLiteral kGradients = "gradients";
constexpr llvm::StringLiteral kOptimizer = "optimizer";
constexpr llvm::StringLiteral kActivations = "activations";
constexpr llvm::StringLiteral kWorkspace = "workspace";
constexpr llvm::StringLiteral kCommunication = "communication";
} // namespace categories

llvm::StringRef categoryOf(graph::VariableOp variable);

/// The buffer under an operand of an Exec op; null for the index sequence.
inline BufferOp storageOf(mlir::Value view) {
  return view.getDefiningOp<ViewOp>().getStorage();
}

/// How often an op runs each time that its entry does.
inline int64_t turnsOf(mlir::Operation *op) {
  auto loop = op->getParentOfType<LoopOp>();
  return loop ? loop.getCount() * turnsOf(loop) : 1;
}

/// The same in one CUDA graph, which holds one micro-batch of packed rows.
inline int64_t recordedTurnsOf(mlir::Operation *op) {
  auto loop = op->getParentOfType<LoopOp>();
  if (!loop)
    return 1;
  const bool isPacked =
      loop.getExtent() && loop.getOver() == graph::LoopKind::Batch;
  return (isPacked ? 1 : loop.getCount()) * recordedTurnsOf(loop);
}

} // namespace memopt::exec

#endif
