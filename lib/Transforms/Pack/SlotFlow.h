#ifndef MEMOPT_TRANSFORMS_PACK_SLOTFLOW_H
#define MEMOPT_TRANSFORMS_PACK_SLOTFLOW_H

#include "memopt/Dialect/Graph/Ops.h"

#include <compare>

namespace memopt {

/// A value that has slots along one factor of its elements. Only those in use
/// may be relied on.
struct Slots {
  auto operator<=>(const Slots &) const = default;

  graph::Counter counter = graph::Counter::None;
  int64_t count = 0;
  /// The elements of one slot.
  int64_t inner = 1;
};

/// Follows the slots of packed rows through an entry of fused kernels.
struct SlotFlow {
  explicit SlotFlow(graph::EntryOp entry);

  struct Use {
    Slots slots;
    /// Whether it can leave out the slots that are not in use.
    bool isShortened = false;
    bool sums = false;
  };

  /// Of each kernel that reads slots, and each loop that cuts them.
  llvm::DenseMap<mlir::Operation *, Use> uses;
  /// A kernel that mixes slots, and cannot leave any out.
  mlir::Operation *obstacle = nullptr;
};

} // namespace memopt

#endif
