#ifndef MEMOPT_TRANSFORMS_SPLIT_MOMENT_H
#define MEMOPT_TRANSFORMS_SPLIT_MOMENT_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// One of Adam's running averages for one parameter, in new variables.
///
/// In 8 bits, a block of up to 256 values shares its largest magnitude as a
/// scale, and a code is a root of a value's share of that, so small values keep
/// their precision. Rounding is random and unbiased: the square changes by
/// 0.1% a step, which rounding to the nearest code would never follow.
class Moment {
public:
  enum class Order : uint8_t { Mean, Square };

  /// `share` is the length of this rank's run of it, or 0 for all.
  Moment(graph::Builder &b, graph::VariableOp parameter, Order order,
         bool inEightBits, int64_t share);

  /// 0 for a tensor that stays in f32: a small one, as in bitsandbytes, or one
  /// that no useful block divides.
  static int64_t chooseBlock(int64_t count);

  /// The value at the start of the step, in its gradient's shape.
  mlir::Value read() const { return before; }
  void assignIf(mlir::Value applies, mlir::Value after);

private:
  /// The share of the scale that a code stands for.
  mlir::Value decode(mlir::Value code);
  mlir::Value encode(mlir::Value share);
  double highestCode() const { return order == Order::Mean ? 127 : 255; }

  graph::Builder &b;
  Order order;
  graph::VariableOp values;
  /// Null unless the values are codes.
  graph::VariableOp scales;
  mlir::Value oldValues;
  mlir::Value oldScales;
  mlir::Value before;
};

} // namespace memopt

#endif
