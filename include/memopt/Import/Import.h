#ifndef MEMOPT_IMPORT_IMPORT_H
#define MEMOPT_IMPORT_IMPORT_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

#include <filesystem>
#include <map>

namespace memopt {

/// Sizes for symbolic dimensions, by name.
using Dimensions = std::map<std::string, int64_t>;

/// Reads an ONNX model as a module with one Graph entry. Weights stay in their
/// files, which need not exist. Warnings are diagnostics; a failure throws
/// Error.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(const std::filesystem::path &path,
                                             const Dimensions &dimensions,
                                             mlir::MLIRContext &context);

} // namespace memopt

#endif
