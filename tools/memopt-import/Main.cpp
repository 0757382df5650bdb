#include "Tool.h"

#include "base/Error.h"

using namespace memopt;
namespace cl = llvm::cl;

int main(int argc, char **argv) {
  cl::opt<std::string> input(cl::Positional, cl::desc("model.onnx"));
  cl::opt<std::string> output("o", cl::desc("The .mlir file to write"),
                              cl::init("-"), cl::cat(tools::getCategory()));
  cl::opt<bool> listOps("list-ops", cl::desc("Only print the supported ops"),
                        cl::cat(tools::getCategory()));
  tools::ImportFlags flags;
  cl::HideUnrelatedOptions(tools::getCategory());
  tools::parseCommandLine(argc, argv, "Imports an ONNX model as MLIR.\n");
  return tools::runTool([&](mlir::MLIRContext &context) {
    if (listOps) {
      for (const std::string &op : listSupportedOps())
        llvm::outs() << op << "\n";
      return;
    }
    if (input.empty())
      fail("give the model.onnx to import; see memopt-import --help");
    tools::writeModule(*importOnnx(input.getValue(), flags.parse(), context),
                       output);
  });
}
