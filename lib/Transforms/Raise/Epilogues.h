#ifndef MEMOPT_TRANSFORMS_RAISE_EPILOGUES_H
#define MEMOPT_TRANSFORMS_RAISE_EPILOGUES_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// Folds the map that makes `value` into the product that it reads, if it adds
/// a bias or an adapter's product, or scales the latter. Null otherwise.
mlir::Value absorbIntoProduct(graph::Builder &b, mlir::Value value);

} // namespace memopt

#endif
