#ifndef MEMOPT_TRANSFORMS_SPLIT_WIDEREGION_H
#define MEMOPT_TRANSFORMS_SPLIT_WIDEREGION_H

#include "Transforms/LoopBuilder.h"

namespace memopt {

/// Values that should never exist whole, with the ops that make and read them.
class WideRegion {
public:
  /// The values that are as large as a product's result and joined to it, cut
  /// along its rows: those of an MLP and of its gradient. Nothing if an op
  /// among them needs one whole.
  static std::optional<WideRegion> aroundProduct(graph::MatmulOp product,
                                                 int64_t parts);

  /// The same for the values that have a row for each choice of each token.
  static std::optional<WideRegion> aroundExperts(graph::ExpertMatmulOp product,
                                                 int64_t parts);

  /// What leads up to attention or its gradient, cut along the heads.
  static std::optional<WideRegion> beforeAttention(mlir::Operation *attention,
                                                   int64_t parts);

  /// Replaces the ops whose results are not wide by as few loops as their
  /// dependences allow. Each loop computes the wide values that it needs.
  void buildLoops() const;

  const Chunking &getChunking() const { return wide; }

private:
  /// Of the value that owns the storage.
  using IsWide = llvm::function_ref<bool(mlir::Value)>;

  bool spread(mlir::Operation *op, IsWide isWide);
  bool spreadOverRows(mlir::Value product, IsWide isWide);
  void growBackward(mlir::Operation *op, int64_t smallest);

  /// Its inner values are the wide ones.
  Chunking wide;
  /// The members with a result that is not wide.
  llvm::SmallVector<mlir::Operation *> tails;
};

} // namespace memopt

#endif
