// A quick schedule recomputes more than a thorough one, so the search leans to
// plans that chunk and offload instead. This gives the others a second chance.

#include "PlanSearch.h"

#include "memopt/Report/MemoryReport.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {

/// About the most of its recomputation that a thorough schedule saves.
constexpr double kSavedShare = 0.25;

static double findSeconds(ModuleOp planned) {
  return 1e-9 * static_cast<double>(getInteger(planned, attributes::kStepTime));
}

bool PlanSearch::challenge(Finished &best, size_t way, const Offload &offload,
                           int64_t limit) {
  Candidate rival{way, offload};
  rival.footprint = measureQuickly(rival, limit);
  const double recomputing =
      rival.footprint.computing - ways[way].unscheduled.computing;
  const double seconds = findSeconds(*best.module);
  if (rival.footprint.bytes > limit ||
      rival.footprint.seconds - kSavedShare * recomputing >= seconds)
    return false;
  OwningOpRef<ModuleOp> module = finish(rival, limit);
  if (MemoryReport(*module).runningBytes > limit ||
      findSeconds(*module) >= seconds)
    return false;
  best = {rival, std::move(module)};
  return true;
}

void PlanSearch::tryRivals(Finished &best, int64_t limit) {
  // Thorough schedules are slow. They pay where a step waits long for the
  // optimizer's state, whose copies no kernel hides.
  const Candidate &chosen = best.candidate;
  if (chosen.offload.bytes == 0 || chosen.offload.weights > 0 ||
      8 * getInteger(*best.module, attributes::kLinkWait) <
          getInteger(*best.module, attributes::kStepTime))
    return;
  if (const size_t plain = ways[chosen.way].plain; plain != chosen.way)
    challenge(best, plain, chosen.offload, limit);
  const int64_t bytes = chosen.offload.bytes;
  for (const int64_t sixteenths : {15, 14, 13, 12})
    if (!challenge(best, chosen.way, {bytes / 16 * sixteenths}, limit))
      break;
}

} // namespace memopt
