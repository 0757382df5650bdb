#include "memopt/Driver/ModuleFile.h"

#include "base/Error.h"
#include "memopt/Driver/Pipeline.h"
#include "memopt/Transforms/Passes.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/SourceMgr.h"

#include <filesystem>

using namespace mlir;
namespace fs = std::filesystem;

namespace memopt::tools {
namespace {

OwningOpRef<ModuleOp> parse(std::unique_ptr<llvm::MemoryBuffer> text,
                            MLIRContext &context) {
  if (isBytecode(text->getBuffer()))
    fail("it is MLIR's bytecode, and a module is text");
  screenText(text->getBuffer());
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(text), SMLoc());
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(
      sources, ParserConfig(&context, /*verifyAfterParse=*/false));
  if (!module)
    fail("it is not a memopt module, or is cut short or corrupt");
  return module;
}

/// A module may lie far from its model, so it names weights anywhere. Their
/// fingerprints show that its author had those files: without that, it could
/// have any file of this machine read as weights and saved with the results.
void checkWeightFiles(ModuleOp module, const fs::path &path) {
  const fs::path folder = weakly_canonical(absolute(path).parent_path());
  for (graph::VariableOp variable : module.getOps<graph::VariableOp>()) {
    const StringAttr name = variable.getFileAttr();
    if (!name || variable.getFingerprint().value_or(0) != 0)
      continue;
    const fs::path file = name.str();
    if (name.getValue().contains('\0') ||
        (exists(file) &&
         *canonical(file).lexically_relative(folder).begin() == ".."))
      fail("the weight '", variable.getSymName().str(), "' is said to be in ",
           file, ", which is outside the module's folder and has no ",
           "fingerprint; import the model again");
  }
}

void verifyPlan(ModuleOp planned) {
  PassManager passes(planned.getContext());
  passes.addPass(createVerifyPlan());
  if (failed(passes.run(planned)))
    fail("its plan is corrupt");
}

} // namespace

OwningOpRef<ModuleOp> readModule(const std::string &path,
                                 MLIRContext &context) {
  // A device may have no end.
  if (std::error_code unknown; fs::is_character_file(path, unknown))
    fail("cannot open ", std::quoted(path), ": it is not a file");
  auto text = llvm::MemoryBuffer::getFileOrSTDIN(path);
  if (!text)
    fail("cannot open ", std::quoted(path), ": ", text.getError().message());
  try {
    OwningOpRef<ModuleOp> module = parse(std::move(*text), context);
    checkModule(*module);
    checkWeightFiles(*module, path);
    if (isPlanned(*module))
      verifyPlan(*module);
    return module;
  } catch (const std::runtime_error &error) {
    fail("cannot read ", std::quoted(path), ": ", error.what());
  }
}

} // namespace memopt::tools
