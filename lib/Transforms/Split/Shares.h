#ifndef MEMOPT_TRANSFORMS_SPLIT_SHARES_H
#define MEMOPT_TRANSFORMS_SPLIT_SHARES_H

// A sharded tensor is flattened, padded with zeros, and cut into one run of
// equal length for each rank, which is that rank's share.

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// All ranks' shares of `length` elements, in a row.
inline mlir::Value padToShares(graph::Builder &b, mlir::Value whole,
                               int64_t length) {
  return b.pad(b.reshape(whole, countOf(whole)), 0, 0,
               b.countRanks() * length - countOf(whole), 0);
}

inline mlir::Value joinShares(graph::Builder &b, mlir::Value share,
                              llvm::ArrayRef<int64_t> shape) {
  const int64_t padded = b.countRanks() * countOf(share);
  const bool isPadded = padded != productOf(shape);
  const mlir::Value all =
      b.make<graph::AllGatherOp>(
           typeOf(share).clone(isPadded ? Shape{padded} : Shape(shape)), share)
          .getResult(0);
  return isPadded ? b.reshape(b.slice(all, 0, 0, productOf(shape)), shape)
                  : all;
}

/// Makes a variable hold only this rank's share.
inline void shard(graph::VariableOp variable, int64_t length) {
  variable.setWhole(variable.getType().getShape());
  variable.setType(variable.getType().clone(Shape{length}));
}

} // namespace memopt

#endif
