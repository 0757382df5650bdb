#ifndef MEMOPT_TRANSFORMS_SPLIT_GRADIENTSUMS_H
#define MEMOPT_TRANSFORMS_SPLIT_GRADIENTSUMS_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// The sum of all ranks' terms of a gradient; or, unless `length` is 0, this
/// rank's share of it. With `eachTurn`, micro-batches add up shares.
mlir::Value sumGradient(graph::Builder &b, mlir::Value term, int64_t length,
                        bool eachTurn);

} // namespace memopt

#endif
