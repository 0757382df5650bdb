#ifndef MEMOPT_TRANSFORMS_LOOPBUILDER_H
#define MEMOPT_TRANSFORMS_LOOPBUILDER_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// The first way to cut `op` into that many parts that `suits`, if there is
/// one.
std::optional<graph::LoopAxis>
findLoopAxis(mlir::Operation *op, int64_t parts,
             llvm::function_ref<bool(const graph::LoopAxis &)> suits);

/// Ops that run in parts, and how.
struct Chunking {
  int64_t parts = 1;
  /// Each has one result.
  llvm::DenseMap<mlir::Operation *, graph::LoopAxis> members;
  /// The results that stay in parts for other members, and their cut axes.
  llvm::DenseMap<mlir::Value, int64_t> inner;
  /// Other elementwise work on this many elements is also done inside the loop.
  int64_t largeCount = 0;
};

/// Builds one loop, which computes the members that its results need.
class LoopBuilder {
public:
  LoopBuilder(const Chunking &chunking, mlir::Location location);

  /// The loop gives this result of a member to the ops outside it.
  void addResult(mlir::Value value);
  /// The loop hands this inner value, which is cut along its rows, to the host.
  void addStream(mlir::Value value, int64_t port);
  /// Inserts the loop after an op. The block then needs sorting.
  void finish(mlir::Operation *after);

private:
  struct Result {
    mlir::Value original;
    mlir::Value next;
    int64_t axis;
  };

  mlir::Value capture(mlir::Value outer);
  /// This turn's part of a value, or all of it for LoopAxis::kNone.
  mlir::Value bringIn(mlir::Value value, int64_t axis);
  mlir::Value buildPart(mlir::Value value, int64_t axis);
  mlir::Value cloneInParts(mlir::Operation *op, const graph::LoopAxis &axis);

  const Chunking &chunking;
  std::unique_ptr<mlir::Block> body = std::make_unique<mlir::Block>();
  graph::Builder b;
  llvm::SetVector<mlir::Value> captures;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, mlir::Value> known;
  llvm::SmallVector<Result> sums;
  llvm::SmallVector<Result> stacks;
};

} // namespace memopt

#endif
