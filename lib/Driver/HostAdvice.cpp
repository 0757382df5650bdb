// What a search can tell the user about the host's memory and its link.

#include "PlanSearch.h"

#include "base/Error.h"
#include "memopt/Support/Module.h"

#include "llvm/Support/SaveAndRestore.h"

#include <cmath>
#include <numeric>

using namespace mlir;

namespace memopt {

/// A smaller gain is not worth a note.
constexpr double kWorthwhile = 0.1;

double measureUpdateCopies(ModuleOp planned, const Target &target) {
  const int64_t updated = getInteger(planned, attributes::kHostPersistent) -
                          getInteger(planned, attributes::kHostFrozen);
  return static_cast<double>(updated) / target.getDuplexBandwidth();
}

std::string describeHostBudget(int64_t bytes) {
  const int64_t unit = bytes < 4096 * kMiB ? kMiB : 1024 * kMiB;
  return concat(describeBytes(bytes),
                " of host memory (--host-budget=", ceilDiv(bytes, unit),
                unit == kMiB ? "MiB)" : "GiB)");
}

void PlanSearch::noteFasterHost(ModuleOp planned, const Candidate &chosen,
                                int64_t limit) {
  const double seconds = getSeconds(planned, attributes::kStepTime);
  // A plan that leaves much of the host unused has no use for more.
  const int64_t room = findHostRoom(ways[chosen.way], chosen.offload);
  if (chosen.footprint.hostBytes < room - room / 4)
    return;
  const llvm::SaveAndRestore unlimited(hostBudget, kAnyHostBytes);
  Candidate faster;
  faster.footprint.seconds = (1 - kWorthwhile) * seconds;
  for (size_t way = ways[chosen.way].plain; way <= chosen.way; ++way)
    if (ways[way].isReached)
      tryWay(way, limit, faster);
  if (faster.footprint.bytes <= limit && faster.footprint.hostBytes > room)
    appendText(
        planned, attributes::kNotes,
        concat("with ", describeHostBudget(faster.footprint.hostBytes),
               ", a step would take a predicted ",
               std::lround(100 * (1 - faster.footprint.seconds / seconds)),
               "% less time"));
}

/// An update crosses once in a step, and weights once for each micro-batch.
void PlanSearch::noteLargerBatch(ModuleOp planned,
                                 const Candidate &chosen) const {
  const double fixed = measureUpdateCopies(planned, target) +
                       (ways[chosen.way].countSweeps() < 2
                            ? 2 * static_cast<double>(chosen.offload.weights) /
                                  target.hostBandwidth
                            : 0);
  const double gain =
      std::min(fixed, getSeconds(planned, attributes::kLinkWait)) / 2 /
      getSeconds(planned, attributes::kStepTime);
  if (gain >= kWorthwhile)
    appendText(
        planned, attributes::kNotes,
        concat("kernels wait for copies that do not grow with the batch; "
               "with twice the batch, a row would take up to ",
               std::lround(100 * gain), "% less time"));
}

std::optional<int64_t> PlanSearch::findLeastHost(int64_t limit,
                                                 int64_t tooFew) {
  constexpr int kHalvings = 3;
  const Footprint roomiest = findSmallest().footprint;
  if (roomiest.bytes > limit)
    return std::nullopt;
  int64_t enough = roomiest.hostBytes;
  tooFew = std::max(tooFew, PersistentRegion(*prepare(0).fused).size - limit);
  for (int step = 0; step < kHalvings && enough - tooFew > enough / 16;
       ++step) {
    const llvm::SaveAndRestore fewer(hostBudget, std::midpoint(tooFew, enough));
    const llvm::SaveAndRestore unknown(smallest, std::optional<Candidate>());
    (findSmallest().footprint.bytes <= limit ? enough : tooFew) = hostBudget;
  }
  return enough;
}

} // namespace memopt
