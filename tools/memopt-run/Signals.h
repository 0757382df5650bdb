#ifndef MEMOPT_RUN_SIGNALS_H
#define MEMOPT_RUN_SIGNALS_H

#include <atomic>
#include <csignal>

namespace memopt::run {

/// Whether Ctrl-C, SIGTERM, a hang-up or a closed pipe has come since
/// catchStopSignals.
inline std::atomic<bool> isAskedToStop = false;

inline void catchStopSignals() {
  const auto ask = [](int) { isAskedToStop = true; };
  for (const int number : {SIGINT, SIGTERM, SIGPIPE})
    std::signal(number, ask);
  // Under nohup, a run outlives its terminal.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN)
    std::signal(SIGHUP, ask);
}

} // namespace memopt::run

#endif
