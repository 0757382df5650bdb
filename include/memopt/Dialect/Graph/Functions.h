#ifndef MEMOPT_DIALECT_GRAPH_FUNCTIONS_H
#define MEMOPT_DIALECT_GRAPH_FUNCTIONS_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt::graph {

/// What a gradient rule sees: y = f(x, other), and y's cotangent g.
struct Pullback {
  Builder &b;
  mlir::Value x;
  mlir::Value other;
  mlir::Value y;
  mlir::Value g;
};

/// All that is known of one function of `graph.map`.
struct FunctionRule {
  using Gradient = mlir::Value (*)(const Pullback &);

  Function function;
  unsigned arity;
  Number (*evaluate)(Number, Number, Number);
  /// The scalar op for floats and for integers, with a comparison's predicate
  /// after a space. Without one for integers, they are converted to floats.
  llvm::StringRef floatOp;
  llvm::StringRef integerOp;
  /// By operand. Null where the function is constant almost everywhere.
  std::array<Gradient, 3> gradients;
  /// For a function that has no scalar op.
  mlir::Value (*expand)(Builder &, mlir::Value) = nullptr;
  PrecisionRule precision = PrecisionRule::Follow;

  bool compares() const { return floatOp.contains(' '); }
};

const FunctionRule &ruleOf(Function function);

/// The type in which a fused body holds an element: f32, i64 or i1.
mlir::Type scalarTypeOf(mlir::Type element);

mlir::Value buildScalarConstant(mlir::OpBuilder &b, mlir::Location location,
                                Number number, mlir::Type element);

/// Converts a scalar, and rounds it as storing it in `element` would.
mlir::Value convertScalar(mlir::OpBuilder &b, mlir::Value scalar,
                          mlir::Type element);

} // namespace memopt::graph

#endif
