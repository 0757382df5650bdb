#ifndef MEMOPT_TRANSFORMS_PIPELINE_H
#define MEMOPT_TRANSFORMS_PIPELINE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace memopt {

struct PlanOptions {
  /// As typed: a size or "min". Empty plans for speed in the target's memory.
  std::string budget;
  std::string target;
  std::string precision;
  std::string optimizer = "adamw";
  std::string loss;
  bool clip = true;
  std::vector<std::string> train;
  std::vector<std::string> freeze;
};

/// Reads "16GiB", "16 GB", "1.5g" or a number of bytes. A lone letter is a
/// power of 1024. Throws Error.
int64_t parseSize(llvm::StringRef text);

/// The passes that make an imported model a fused training step.
void addPreparationPasses(mlir::OpPassManager &passes,
                          const PlanOptions &options);

bool isPlanned(mlir::ModuleOp module);

/// Plans an imported model. Throws DoesNotFit, naming the smallest budget that
/// does. Returns null after a pass has reported an error.
mlir::OwningOpRef<mlir::ModuleOp> plan(mlir::ModuleOp imported,
                                       const PlanOptions &options);

} // namespace memopt

#endif
