#ifndef MEMOPT_DRIVER_SPECULATION_H
#define MEMOPT_DRIVER_SPECULATION_H

#include "mlir/IR/Threading.h"

namespace memopt {

/// How many tasks can run ahead at once. Each holds a copy of the model's
/// graph.
inline size_t countSpeculations() {
  constexpr unsigned kMost = 8;
  return std::min(llvm::hardware_concurrency().compute_thread_count(), kMost);
}

/// Runs tasks side by side that a search will probably need. They may only fill
/// its caches, so its result does not depend on the number of cores. One that
/// fails says nothing, and fails again if the search does come to it.
inline void speculate(mlir::MLIRContext &context, size_t count,
                      llvm::function_ref<void(size_t)> task) {
  if (count < 2)
    return;
  const mlir::ScopedDiagnosticHandler quiet(&context,
                                            [](mlir::Diagnostic &) {});
  const bool hadThreads = context.isMultithreadingEnabled();
  context.enableMultithreading();
  mlir::parallelFor(&context, 0, count, [&](size_t index) {
    try {
      task(index);
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch)
    }
  });
  context.enableMultithreading(hadThreads);
}

} // namespace memopt

#endif
