#include "SlowPaths.h"

#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Graph/Launches.h"
#include "memopt/Support/Module.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>
#include <map>

using namespace mlir;

namespace memopt {

using namespace graph;

static double countUsualTurns(Operation *op) {
  auto loop = op->getParentOfType<LoopOp>();
  return loop ? usualShareOf(loop) * static_cast<double>(loop.getCount()) *
                    countUsualTurns(loop)
              : 1;
}

void noteSlowPaths(EntryOp entry, double stepSeconds) {
  constexpr double kLeastShare = 0.05;
  auto module = entry->getParentOfType<ModuleOp>();
  const Target target = Target::of(module);
  struct Path {
    llvm::SetVector<StringRef> modules;
    double seconds = 0;
  };
  std::map<std::string_view, Path> paths;
  entry.walk([&](Kernel kernel) {
    if (!target.isGpu() || isa<LoopOp>(kernel))
      return;
    const std::string_view reason =
        kernels::workOf(describeLaunch(kernel)).slowPath;
    if (reason.empty())
      return;
    paths[reason].modules.insert(labelOf(kernel));
    // A kernel that only waits to be launched is not slowed.
    paths[reason].seconds +=
        countUsualTurns(kernel) *
        (estimateSeconds(kernel, target) - target.launchSeconds);
  });
  for (const auto &[reason, path] : paths) {
    if (path.seconds < kLeastShare * stepSeconds)
      continue;
    const size_t others = path.modules.size() - 1;
    appendText(
        module, attributes::kNotes,
        concat("'", path.modules[0].str(), "'",
               others > 0 ? concat(" and ", others, " more take") : " takes",
               " a slow path, for a predicted ",
               std::lround(100 * path.seconds / stepSeconds),
               "% of the step: ", reason));
  }
}

} // namespace memopt
