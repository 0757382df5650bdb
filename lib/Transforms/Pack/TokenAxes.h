#ifndef MEMOPT_TRANSFORMS_PACK_TOKENAXES_H
#define MEMOPT_TRANSFORMS_PACK_TOKENAXES_H

#include "memopt/Dialect/Graph/Interfaces.h"

#include <compare>

namespace memopt {

/// An index that is one factor of a tensor's axis, as the position is of the
/// rows of a matrix that was [batch, position, feature].
struct Index {
  /// The same index of a tensor whose elements have the same order; nothing if
  /// it would lie across axes.
  static std::optional<Index> locate(llvm::ArrayRef<int64_t> shape,
                                     int64_t outer, int64_t size);

  /// One of size 1 is the same everywhere, and lies nowhere.
  bool exists() const { return size > 1; }
  /// The product of all sizes before it.
  int64_t countOuter(llvm::ArrayRef<int64_t> shape) const {
    return productOf(shape.take_front(axis)) * before;
  }
  /// The elements between one of its values and the next.
  int64_t countInner(llvm::ArrayRef<int64_t> shape) const {
    return productOf(shape) / countOuter(shape) / size;
  }
  /// Where it lies on an axis that a loop would cut together with its own.
  Index moveTo(int64_t other) const {
    return other == graph::LoopAxis::kNone ? Index()
                                           : Index{other, before, size};
  }

  auto operator<=>(const Index &) const = default;

  int64_t axis = 0;
  /// The product of that axis's earlier factors.
  int64_t before = 1;
  int64_t size = 1;
};

/// Where a value of the padded batch has its row and its position.
struct TokenAxes {
  /// The shape of what one token has of the value.
  Shape shrink(llvm::ArrayRef<int64_t> shape) const;

  std::optional<TokenAxes> reshape(llvm::ArrayRef<int64_t> from,
                                   llvm::ArrayRef<int64_t> to) const;

  /// Those of each operand, given those of an op's result; nothing if the op
  /// mixes rows or positions.
  std::optional<std::vector<TokenAxes>> trace(mlir::Operation *op) const;

  auto operator<=>(const TokenAxes &) const = default;

  Index row;
  Index position;
};

} // namespace memopt

#endif
