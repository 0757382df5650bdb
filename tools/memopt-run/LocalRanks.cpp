#include "LocalRanks.h"

#include "Signals.h"
#include "base/Error.h"
#include "ranks/Socket.h"

#include <csignal>
#include <cstring>
#include <iostream>
#include <map>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace memopt::run {
namespace {

using Clock = std::chrono::steady_clock;

void becomeRank(int64_t rank, int64_t ranks, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent)
    _exit(1);
  for (const char *name : {"RANK", "LOCAL_RANK"})
    setenv(name, concat(rank).c_str(), 1);
  for (const char *name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"})
    setenv(name, concat(ranks).c_str(), 1);
}

/// After a failure, the others get time to notice it and to say so.
int waitForRanks(std::map<pid_t, int64_t> running) {
  int result = 0;
  Clock::time_point deadline;
  catchStopSignals();
  while (!running.empty()) {
    int status = 0;
    const auto ended = running.extract(waitpid(-1, &status, WNOHANG));
    if (ended && status != 0 && result == 0) {
      result = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
      deadline = Clock::now() + std::chrono::seconds(8);
    }
    if (ended && WIFSIGNALED(status) && Clock::now() < deadline)
      std::cerr << concat("error: rank ", ended.mapped(),
                          " was ended: ", strsignal(WTERMSIG(status)), "\n");
    if (ended)
      continue;
    const bool isLate = result != 0 && Clock::now() > deadline;
    if (isAskedToStop.exchange(false) || isLate)
      for (const auto &[process, rank] : running)
        kill(process, isLate ? SIGKILL : SIGTERM);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return result;
}

} // namespace

std::optional<int> forkRanks(int64_t ranks, std::string &rendezvous) {
  const Socket reserved = Socket::bind("127.0.0.1:0", /*forOthers=*/false);
  if (rendezvous.empty())
    rendezvous = concat("127.0.0.1:", reserved.port());
  // A process that ignores this signal gets no status of its children.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  std::map<pid_t, int64_t> running;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0)
      fail("cannot start rank ", rank, ": ", std::strerror(errno));
    if (child == 0) {
      becomeRank(rank, ranks, parent);
      return std::nullopt;
    }
    running[child] = rank;
  }
  return waitForRanks(running);
}

} // namespace memopt::run
