#ifndef MEMOPT_TEST_COMPILING_H
#define MEMOPT_TEST_COMPILING_H

// What a reader of the compiler accepts, the rest of it must survive.

#include "Fuzzing.h"
#include "Tool.h"
#include "memopt/Codegen/ProgramWriter.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Report/ReportPage.h"

namespace memopt::fuzz {

struct QuietContext : mlir::MLIRContext {
  QuietContext() : MLIRContext(tools::makeRegistry(), Threading::DISABLED) {
    printOpOnDiagnostic(false);
    getDiagEngine().registerHandler(
        [](mlir::Diagnostic &diagnostic) { llvm::nulls() << diagnostic; });
  }
};

/// An input's size chooses, so that its file alone repeats a finding.
inline PlanOptions chooseOptions(size_t size) {
  const std::array<PlanOptions, 7> all = {
      {{.target = "cpu"},
       {.target = "h100", .optimizer = "sgd"},
       {.target = "cpu", .predictOnly = true},
       {.target = "h100", .predictOnly = true},
       {.target = "t4", .optimizer = "adamw8bit", .loss = "mse"},
       {.target = "a100", .loraRank = 2, .quantize = "nf4"},
       {.target = "cpu", .gpus = 2}}};
  return all[size % all.size()];
}

inline void compile(mlir::ModuleOp module, const PlanOptions &options) {
  try {
    mlir::OwningOpRef<mlir::ModuleOp> planned;
    if (!isPlanned(module)) {
      planned = plan(module, options);
      module = planned.get();
    }
    if (!module)
      return;
    MemoryReport(module).printTable(llvm::nulls());
    printReportPage(module, {}, llvm::nulls());
    serializeProgram(buildProgram(module));
  } catch (const Error &error) {
    llvm::nulls() << error.what();
  }
}

} // namespace memopt::fuzz

#endif
