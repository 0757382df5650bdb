// A quick schedule recomputes more than a thorough one, so the search leans to
// plans that chunk and offload instead. This gives the others a second chance.

#include "PlanSearch.h"

#include "Speculation.h"
#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {

/// About the most of its recomputation that a thorough schedule saves.
constexpr double kSavedShare = 0.25;

static double findSeconds(ModuleOp planned) {
  return getSeconds(planned, attributes::kStepTime);
}

void PlanSearch::challenge(Finished &best, size_t way,
                           ArrayRef<int64_t> amounts, int64_t limit) const {
  const double toBeat = findSeconds(*best.module);
  // One without a module had no hope of that.
  std::vector<std::optional<Finished>> rivals(amounts.size());
  const auto finishRival = [&](size_t index) {
    Candidate rival{way, {amounts[index]}};
    const Footprint &quick = rival.footprint = measureQuickly(rival, limit);
    const double recomputing =
        quick.computing - ways[way].unscheduled.computing;
    const bool mayWin = quick.bytes <= limit &&
                        quick.seconds - kSavedShare * recomputing < toBeat;
    rivals[index] = {rival, mayWin ? finish(rival, limit) : nullptr};
  };
  speculate(*adapted.get().getContext(), amounts.size(), finishRival);
  for (auto [index, rival] : llvm::enumerate(rivals)) {
    if (!rival)
      finishRival(index);
    if (rival && rival->module &&
        MemoryReport(*rival->module).runningBytes <= limit &&
        findSeconds(*rival->module) < findSeconds(*best.module))
      best = std::move(*rival);
  }
}

void PlanSearch::tryRivals(Finished &best, int64_t limit) const {
  // Thorough schedules are slow. They pay where a step waits long for the
  // optimizer's state, whose copies no kernel hides.
  const Offload offload = best.candidate.offload;
  const double waiting =
      std::min(measureUpdateCopies(*best.module, target),
               getSeconds(*best.module, attributes::kLinkWait));
  if (offload.weights > 0 || waiting <= findSeconds(*best.module) / 8)
    return;
  if (const size_t way = best.candidate.way; ways[way].plain != way)
    challenge(best, ways[way].plain, offload.bytes, limit);
  // Amounts that are close finish a few percent apart, in no clear order.
  std::vector<int64_t> amounts;
  for (const int64_t share : {18, 19, 20, 21, 22, 23, 25, 26})
    amounts.push_back(offload.bytes / 24 * share);
  challenge(best, best.candidate.way, amounts, limit);
}

} // namespace memopt
