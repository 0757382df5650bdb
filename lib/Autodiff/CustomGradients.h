#ifndef MEMOPT_AUTODIFF_CUSTOMGRADIENTS_H
#define MEMOPT_AUTODIFF_CUSTOMGRADIENTS_H

#include "memopt/Dialect/Graph/Builder.h"

#include "mlir/IR/IRMapping.h"

namespace memopt {

/// Applies an entry's `graph.custom_gradient` ops during the reverse sweep.
class CustomGradients {
public:
  explicit CustomGradients(graph::EntryOp entry);

  /// Takes a tap's cotangent, which is null if the loss does not depend on it,
  /// and adds the gradients that waited for no other.
  void pass(graph::Builder &b, graph::TapOp tap, mlir::Value cotangent,
            graph::Cotangents &out);

private:
  mlir::Value rebuild(graph::Builder &b, mlir::Value gradient);

  /// The ops that the forward pass needs. A gradient's others are built again
  /// in its turn, so that their values do not wait through the backward pass.
  llvm::DenseSet<mlir::Operation *> forward;
  /// By each tap that the sweep has passed.
  llvm::DenseMap<mlir::Value, mlir::Value> cotangents;
  mlir::IRMapping rebuilt;
};

} // namespace memopt

#endif
