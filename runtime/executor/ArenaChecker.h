#ifndef MEMOPT_EXECUTOR_ARENACHECKER_H
#define MEMOPT_EXECUTOR_ARENACHECKER_H

#include "executor/Backend.h"
#include <functional>

namespace memopt {

/// Runs an entry so that a wrong plan or kernel shows. Every transient slice
/// holds NaN while it is dead, and a launch that changes the bytes next to its
/// results is an error, as is one that touches a running copy. The back end
/// must keep the entry in one arena.
void runChecked(Backend &backend, const Program &program, const Entry &entry,
                const Usage &usage,
                const std::function<void(const Step &)> &runStep);

} // namespace memopt

#endif
