#include "Driver.h"

using namespace memopt;
namespace cl = llvm::cl;

int main(int argc, char **argv) {
  cl::opt<std::string> input(cl::Positional, cl::Required,
                             cl::desc("model.onnx"));
  cl::opt<std::string> output("o", cl::desc("The .mlir file to write"),
                              cl::init("-"), cl::cat(tools::getCategory()));
  tools::ImportFlags flags;
  cl::HideUnrelatedOptions(tools::getCategory());
  tools::parseCommandLine(argc, argv, "Imports an ONNX model as MLIR.\n");
  return tools::runTool([&](mlir::MLIRContext &context) {
    tools::writeModule(*importOnnx(input.getValue(), flags.parse(), context),
                       output);
  });
}
