#ifndef MEMOPT_REPORT_SAVINGS_H
#define MEMOPT_REPORT_SAVINGS_H

#include "mlir/IR/BuiltinOps.h"

#include <string>
#include <vector>

namespace memopt {

/// The bytes that one lever keeps out of memory. docs/memory.md has the
/// method.
struct Saving {
  llvm::StringRef lever;
  int64_t bytes = 0;
  std::string remark;
  /// What it adds to the predicted step, where that is known.
  double seconds = 0;
};

/// The levers that a planned module uses.
std::vector<Saving> listSavings(mlir::ModuleOp planned, int64_t runningBytes);

/// What the quantized weights of a planned module would take more as floats.
int64_t measureQuantizationSaving(mlir::ModuleOp planned);

} // namespace memopt

#endif
