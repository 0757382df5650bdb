#ifndef MEMOPT_TOOLS_TOOL_H
#define MEMOPT_TOOLS_TOOL_H

// What the compiler's three tools share: options, input, output and errors.

#include "memopt/Driver/Pipeline.h"
#include "memopt/Import/Import.h"

#include "llvm/Support/CommandLine.h"

namespace memopt::tools {

llvm::cl::OptionCategory &getCategory();

/// Registers the options of import while it lives.
class ImportFlags {
public:
  ImportFlags();
  /// One for each size of the dimension that has several, the largest first.
  std::vector<ImportOptions> parseAll() const;
  ImportOptions parse() const;

private:
  llvm::cl::list<std::string> dimensions;
  llvm::cl::opt<bool> roundAsDeclared;
  llvm::cl::list<std::string> inputs;
};

/// Registers the planning options while it lives.
class PlanFlags {
public:
  PlanFlags();
  PlanOptions get() const;
  /// Whether any option was given that only a model not yet planned can take.
  bool isAnyGiven() const;
  /// Plans a model unless it is planned already, and prints the report.
  mlir::OwningOpRef<mlir::ModuleOp> plan(const std::string &path,
                                         const ImportFlags &importFlags,
                                         mlir::MLIRContext &context) const;

  llvm::cl::opt<std::string> budget;
  llvm::cl::opt<std::string> report;

private:
  llvm::cl::opt<std::string> target;
  llvm::cl::opt<std::string> precision;
  llvm::cl::opt<std::string> optimizer;
  llvm::cl::opt<std::string> loss;
  llvm::cl::opt<bool> noClip;
  llvm::cl::list<std::string> train;
  llvm::cl::list<std::string> freeze;
  llvm::cl::opt<int64_t> loraRank;
  llvm::cl::opt<double> loraAlpha;
  llvm::cl::opt<double> loraDropout;
  llvm::cl::list<std::string> loraTargets;
  llvm::cl::opt<std::string> quantize;
  llvm::cl::opt<bool> noDoubleQuant;
  llvm::cl::list<std::string> noQuantize;
  llvm::cl::opt<std::string> hostBudget;
  llvm::cl::opt<bool> predict;
  llvm::cl::opt<int64_t> gpus;
  llvm::cl::opt<std::string> sharding;
  llvm::cl::list<int64_t> rowLengths;
  llvm::cl::opt<int64_t> mostTokens;
  llvm::cl::opt<double> labelShare;
  llvm::cl::opt<std::string> generate;
  llvm::cl::opt<int64_t> generateRows;
};

void parseCommandLine(int argc, char **argv, const char *overview);

mlir::DialectRegistry makeRegistry();

bool isOnnx(const std::string &path);

/// Reads an ONNX model, or an imported or a planned module.
mlir::OwningOpRef<mlir::ModuleOp> loadModel(const std::string &path,
                                            const ImportOptions &options,
                                            mlir::MLIRContext &context);

/// "-" is standard output.
void writeModule(mlir::ModuleOp module, const std::string &path);

/// Runs a tool's work, prints its diagnostics and errors, and gives its exit
/// status.
int runTool(llvm::function_ref<void(mlir::MLIRContext &)> work);

} // namespace memopt::tools

#endif
