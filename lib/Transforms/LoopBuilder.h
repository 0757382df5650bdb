#ifndef MEMOPT_TRANSFORMS_LOOPBUILDER_H
#define MEMOPT_TRANSFORMS_LOOPBUILDER_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// The first way to cut `op` into that many parts that `suits`, if there is
/// one.
std::optional<graph::LoopAxis>
findLoopAxis(mlir::Operation *op, int64_t parts,
             llvm::function_ref<bool(const graph::LoopAxis &)> suits);

constexpr int64_t kWhole = graph::LoopAxis::kNone;

/// The axis along which a loop cuts one of its op's results, or kWhole.
inline int64_t cutOf(mlir::Value result, const graph::LoopAxis &axis) {
  return axis.results[mlir::cast<mlir::OpResult>(result).getResultNumber()];
}

/// The whole whose parts along `axis` lie one after another in `stack`.
mlir::Value unstack(graph::Builder &b, mlir::Value stack,
                    llvm::ArrayRef<int64_t> part, int64_t axis,
                    llvm::ArrayRef<int64_t> whole);

/// Whether a value is a variable, or a rounded or expanded copy of one.
bool isWeight(mlir::Value value);

/// Ops that run in parts, and how.
struct Chunking {
  int64_t parts = 1;

  llvm::DenseMap<mlir::Operation *, graph::LoopAxis> members;
  /// The results that stay in parts for other members, and their cut axes.
  llvm::DenseMap<mlir::Value, int64_t> inner;
  /// Other elementwise work on at least this many elements is also done inside.
  int64_t largeCount = 0;
  /// Whether each turn rounds the weights anew, so that no copy of one lasts.
  bool roundsWeights = false;
  /// Whether a sum goes back to its op's type, which takes less room than f32.
  bool roundsSums = false;
  graph::LoopKind over = graph::LoopKind::Batch;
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
  graph::LoopOp finish(mlir::Operation *after);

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
  mlir::Value buildWhole(mlir::Value value);
  mlir::Value cloneInParts(mlir::Value result, const graph::LoopAxis &axis);

  const Chunking &chunking;
  mlir::Location location;
  std::unique_ptr<mlir::Block> body = std::make_unique<mlir::Block>();
  graph::Builder b;
  llvm::SetVector<mlir::Value> captures;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, mlir::Value> known;
  /// By op, and the cut axis of its first result.
  llvm::DenseMap<std::pair<mlir::Operation *, int64_t>, mlir::Operation *>
      clones;
  llvm::SmallVector<Result> sums;
  llvm::SmallVector<Result> stacks;
};

} // namespace memopt

#endif
