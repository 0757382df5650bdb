#ifndef MEMOPT_TRANSFORMS_REWRITING_H
#define MEMOPT_TRANSFORMS_REWRITING_H

#include "memopt/Dialect/Graph/Builder.h"

namespace memopt {

/// The bodies of all entries and loops, inner ones first.
llvm::SmallVector<mlir::Block *> blocksOf(mlir::ModuleOp module);

/// Offers each op of every entry and loop, in order, to `rewrite`, with a
/// builder placed before it. A value that it returns replaces the op's first
/// result. Dead ops are erased afterwards.
void rewriteEach(
    mlir::ModuleOp module,
    llvm::function_ref<mlir::Value(graph::Builder &, mlir::Operation *)>
        rewrite);

/// The value under all of a value's views, also outside the loops that it
/// enters.
mlir::Value outerSourceOf(mlir::Value value);

bool isBatchLoop(mlir::Operation *op);

/// Whether its rows lie end to end.
bool isPacked(graph::EntryOp entry);

/// Whether an input has a first axis that ranks and micro-batches divide.
bool isDivided(graph::InputOp input);

void mergeEqualOps(mlir::ModuleOp module);

/// Whether two views have the same elements in the same order.
bool readAlike(const graph::Layout &lhs, const graph::Layout &rhs);

/// The same, for values that also have one type.
bool areAlike(mlir::Value lhs, mlir::Value rhs);

/// Puts views after their sources and marks at the end, once kernels have
/// moved.
void restoreOrder(mlir::Block &block);

/// The operands of the op that makes `value`, if it is a map of `function`.
mlir::ValueRange matchMap(mlir::Value value, graph::Function function);

/// The same, looking under views, which are then applied to the operands.
llvm::SmallVector<mlir::Value> matchMapUnderViews(graph::Builder &b,
                                                  mlir::Value value,
                                                  graph::Function function);

/// Calls `match` on the operands of a commutative map, in both orders.
mlir::Value
matchEitherWay(mlir::Value value, graph::Function function,
               llvm::function_ref<mlir::Value(mlir::Value, mlir::Value)> match);

/// The vector that `value` repeats for every row of `columns`, or null.
mlir::Value matchPerColumn(mlir::Value value, int64_t columns);

/// The value for each row that `value` repeats along its last axis, or null.
mlir::Value unspread(mlir::Value value);

/// Cuts the given axes down to their first element.
mlir::Value narrow(graph::Builder &b, mlir::Value value,
                   llvm::ArrayRef<int64_t> axes);

/// The axes along which none of the values varies, though they are longer
/// than 1.
Shape findRepeatedAxes(mlir::ValueRange values);

/// In the order in which their values are computed.
void sortByProducer(llvm::MutableArrayRef<graph::GradientOp> gradients);

/// The size of the first axis of every padded input that has one; 0 if they
/// differ.
int64_t findBatchRows(mlir::Operation *moduleOrEntry);

/// The same for the second axis of those that hold integers.
int64_t findRowLength(mlir::ModuleOp module);

/// Whether an entry has gradients. Before differentiation, they are its own.
bool hasGradients(graph::EntryOp entry);

/// The ops that an entry's outputs and updates need, as against its gradients.
llvm::DenseSet<mlir::Operation *> findForwardOps(graph::EntryOp entry);

bool isFromStableHlo(mlir::Operation *op);

/// The first output of an entry, which is its loss; null if it has none.
graph::OutputOp findFirstOutput(graph::EntryOp entry);

/// The one entry of an imported module; null after an error.
graph::EntryOp getImportedEntry(mlir::ModuleOp module);

/// The entry `train`; null after an error.
graph::EntryOp getTrainingEntry(mlir::ModuleOp module);

} // namespace memopt

#endif
