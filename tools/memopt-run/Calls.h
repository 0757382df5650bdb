#ifndef MEMOPT_RUN_CALLS_H
#define MEMOPT_RUN_CALLS_H

// The C API, with exceptions in place of statuses.

#include "base/Error.h"
#include "memopt/memopt.h"

#include <chrono>
#include <iostream>

namespace memopt::run {

inline void check(memopt_status status) {
  if (status == MEMOPT_DOES_NOT_FIT)
    throw DoesNotFit(memopt_last_error());
  if (status != MEMOPT_OK)
    throw Error(memopt_last_error());
}

/// Also prints the warnings that have come up.
inline memopt_info infoOf(memopt_session *session) {
  while (const char *warning = memopt_next_warning(session))
    std::clog << "warning: " << warning << "\n";
  memopt_info info = MEMOPT_INIT(memopt_info);
  check(memopt_get_info(session, &info));
  return info;
}

/// Returns the seconds that it took.
inline double takeStep(memopt_session *session, memopt_dataset *data,
                       const memopt_step &step, memopt_result &result) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point before = Clock::now();
  check(memopt_train_step(session, data, &step, &result));
  return std::chrono::duration<double>(Clock::now() - before).count();
}

} // namespace memopt::run

#endif
