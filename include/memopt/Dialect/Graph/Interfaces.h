#ifndef MEMOPT_DIALECT_GRAPH_INTERFACES_H
#define MEMOPT_DIALECT_GRAPH_INTERFACES_H

#include "memopt/Dialect/Graph/Layout.h"
#include "memopt/Support/Target.h"

#include "mlir/IR/OpDefinition.h"

#include <vector>

namespace memopt::graph {

class Builder;

/// Holds every int64_t and every double exactly.
using Number = long double;
/// A tensor's elements in row-major order.
using Numbers = std::vector<Number>;

/// Collects what gradient rules produce. A cotangent has its value's shape and
/// any float type.
class Cotangents {
public:
  virtual ~Cotangents() = default;
  /// Calls `build` only if `operand` depends on a trained parameter.
  virtual void add(mlir::Value operand,
                   llvm::function_ref<mlir::Value()> build) = 0;
  /// The cotangent of the run of `operand` that starts there on an axis.
  virtual void addPart(mlir::Value operand, int64_t axis, int64_t start,
                       mlir::Value cotangent) = 0;
  /// Fails the differentiation if `operand`, named `what`, needs a gradient.
  virtual void refuse(mlir::Value operand, llvm::StringRef what) = 0;
  /// The cotangent of a result after the first, which may be zeros.
  virtual mlir::Value take(mlir::Value result) = 0;
};

/// One way to run an op in parts. Cut each listed axis into n equal runs, for
/// any n that divides `extent`: the op on the i-th runs of its operands gives
/// the i-th runs of its results.
struct LoopAxis {
  /// An operand that every part reads whole, or a result that is the sum of the
  /// parts' results.
  static constexpr int64_t kNone = -1;

  Shape operands;
  Shape results;
  int64_t extent = 1;
};

/// The axes for which `keep` holds, cut alike in all operands and results.
llvm::SmallVector<LoopAxis>
matchingAxes(mlir::Operation *op, llvm::function_ref<bool(int64_t)> keep);

mlir::Operation *cloneOnSlice(mlir::OpBuilder &b, mlir::Operation *op,
                              const LoopAxis &axis, int64_t parts,
                              mlir::ValueRange operands);

/// Checks that a view is one of `count` equal runs of an axis.
mlir::LogicalResult verifyRun(mlir::Operation *view, int64_t axis,
                              int64_t count, llvm::StringRef nameOfCount);

mlir::LogicalResult verifyContract(mlir::Operation *kernel);

template <typename Op>
struct KeepsContract : mlir::OpTrait::TraitBase<Op, KeepsContract> {
  /// This hook follows the checks of the operands' number and types.
  static mlir::LogicalResult verifyRegionTrait(mlir::Operation *op) {
    return verifyContract(op);
  }
};

enum class PrecisionRule : uint8_t {
  /// The result has the widest type among the operands that are not splats.
  Follow,
  /// The operands and the first result have the 16-bit compute type.
  Narrow,
  /// The result has the type of the first operand.
  First,
  /// The result stays f32.
  Wide,
  /// As Narrow, but the operands after the third keep their types.
  NarrowThree,
};

} // namespace memopt::graph

#include "memopt/Dialect/Graph/Interfaces.h.inc"

#endif
