#ifndef MEMOPT_TRAIN_CHECKPOINT_H
#define MEMOPT_TRAIN_CHECKPOINT_H

#include "executor/Backend.h"

namespace memopt {

/// With the variables, this decides all that later steps do.
struct Progress {
  uint64_t seed = 0;
  int64_t stepsDone = 0;
  /// Fingerprints of what a checkpoint relies on and does not hold: the frozen
  /// weights, and the last step's dataset, batch size and shuffling.
  uint64_t frozenWeights = 0;
  uint64_t batches = 0;
};

void saveCheckpoint(Backend &backend, const Program &program,
                    const Progress &progress,
                    const std::filesystem::path &path);

/// Changes nothing unless the whole file suits the program.
Progress loadCheckpoint(Backend &backend, const Program &program,
                        uint64_t frozenWeights,
                        const std::filesystem::path &path);

} // namespace memopt

#endif
