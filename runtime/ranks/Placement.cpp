#include "ranks/Placement.h"

#include "base/Error.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace memopt {
namespace {

std::string readText(const char *name) {
  const char *text = std::getenv(name);
  return text ? text : "";
}

int64_t readNumber(const char *name, int64_t absent) {
  const std::string text = readText(name);
  int64_t number = absent;
  const char *end = text.data() + text.size();
  if (!text.empty() &&
      (std::from_chars(text.data(), end, number).ptr != end || number < 0))
    fail("the variable ", name, " is '", text, "', which is not a count");
  return number;
}

/// The variables in which a launcher gives each figure.
struct Launcher {
  const char *name;
  const char *rank;
  const char *ranks;
  const char *localRank;
  const char *localRanks;
};

/// An outer launcher's variables stay set under an inner one, so the innermost
/// comes first.
constexpr Launcher kLaunchers[] = {
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE"}};

/// Of a list such as gpu[03-05,09],login1.
std::string findFirstHost(const std::string &list) {
  const size_t end = list.find_first_of("[,");
  if (end == std::string::npos || list[end] == ',')
    return list.substr(0, end);
  const size_t close = std::min(list.find(']', end), list.size() - 1);
  return list.substr(0, end) +
         list.substr(end + 1, list.find_first_of("-,]", end) - end - 1) +
         findFirstHost(list.substr(close + 1));
}

std::string findRendezvous(bool isOneMachine) {
  constexpr int64_t kFirstPort = 20000;
  constexpr int64_t kPorts = 10000;
  std::string host = isOneMachine ? "127.0.0.1" : readText("MASTER_ADDR");
  if (host.empty())
    host = findFirstHost(readText("SLURM_STEP_NODELIST"));
  const int64_t step =
      16 * readNumber("SLURM_JOB_ID", 0) + readNumber("SLURM_STEP_ID", 0);
  // torchrun's own store has MASTER_PORT.
  const int64_t port =
      readNumber("MASTER_PORT", kFirstPort + step % kPorts) + 1;
  return host.empty() ? "" : concat(host, ":", port);
}

} // namespace

Placement Placement::find() {
  for (const Launcher &launcher : kLaunchers) {
    Placement found{launcher.name, readNumber(launcher.rank, -1),
                    readNumber(launcher.ranks, 1)};
    if (found.rank < 0 || found.ranks <= 1)
      continue;
    if (found.rank >= found.ranks)
      fail(launcher.rank, " is ", found.rank, ", and ", launcher.ranks,
           " is only ", found.ranks);
    // Slurm also has the variables of PMI, without those of a machine's ranks.
    if (found.launcher == "mpiexec" && !readText("SLURM_PROCID").empty() &&
        readText(launcher.localRank).empty())
      continue;
    found.localRank = readNumber(launcher.localRank, found.rank);
    // Slurm writes 4(x2) for two machines with four each.
    const std::string local = readText(launcher.localRanks);
    std::from_chars(local.data(), local.data() + local.size(),
                    found.localRanks);
    found.localRanks = std::clamp<int64_t>(found.localRanks, 1, found.ranks);
    found.isOneMachine = found.localRanks == found.ranks;
    found.hasOpenMpi = found.launcher == "mpirun";
    found.rendezvous = findRendezvous(found.isOneMachine);
    return found;
  }
  return {};
}

} // namespace memopt
