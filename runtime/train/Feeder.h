#ifndef MEMOPT_TRAIN_FEEDER_H
#define MEMOPT_TRAIN_FEEDER_H

#include "executor/Backend.h"
#include "train/Dataset.h"

namespace memopt {

/// Writes batches into the inputs of entries.
class Feeder {
public:
  Feeder(const Program &program, Backend &backend)
      : program(program), backend(backend) {}

  /// Gives the slots that the entry must run for these rows.
  Usage feed(const Entry &entry, const Dataset &dataset,
             std::span<const int64_t> rows);

  /// Collects a batch of the training entry while the device is busy, if the
  /// back end has a channel for it. Feeding the same rows next is then one
  /// copy.
  void prepare(const Entry &entry, const Dataset &dataset,
               std::span<const int64_t> rows);

private:
  struct Batch {
    const Entry *entry = nullptr;
    uint64_t dataset = 0;
    std::vector<int64_t> rows;
  };

  /// Whose rows of the batch an entry takes.
  int64_t rankOf(const Entry &entry) const;

  const Program &program;
  Backend &backend;
  Batch prepared;
};

} // namespace memopt

#endif
