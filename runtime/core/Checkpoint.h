#ifndef MEMOPT_CORE_CHECKPOINT_H
#define MEMOPT_CORE_CHECKPOINT_H

#include "core/Backend.h"

namespace memopt {

/// With the variables, this decides all that later steps do.
struct Progress {
  uint64_t seed = 0;
  int64_t stepsDone = 0;
};

void saveCheckpoint(Backend &backend, const Program &program,
                    const Progress &progress,
                    const std::filesystem::path &path);

/// Changes nothing unless the whole file suits the program.
Progress loadCheckpoint(Backend &backend, const Program &program,
                        const std::filesystem::path &path);

} // namespace memopt

#endif
