#ifndef MEMOPT_TRAIN_PREDICTIONS_H
#define MEMOPT_TRAIN_PREDICTIONS_H

#include "base/Files.h"
#include "executor/Backend.h"

#include <optional>

namespace memopt {

/// Writes the outputs of an entry, batch by batch, to a safetensors file.
/// Every rank has one, and that of rank 0 writes.
class PredictionWriter {
public:
  /// With no rows in a batch there is one batch, and outputs keep their shapes.
  PredictionWriter(Backend &backend, const Entry &entry, int64_t batchRows,
                   int64_t allRows, const std::filesystem::path &path);

  /// `rows` of the batch are real, and the others only fill it up.
  void startBatch(int64_t rows);
  /// Takes the part of a streamed output that an `emit` launch hands over.
  void takePart(const Step &step);
  /// Takes the other outputs.
  void finishBatch();
  void commit();

private:
  bool hasRows(const Port &port) const;
  void take(size_t port, Address from, int64_t size);
  void keep(size_t port, std::span<const std::byte> bytes);

  Backend &backend;
  const Entry &entry;
  int64_t batchRows;
  std::optional<AtomicFile> file;
  /// By port: the bytes of this batch that this rank has yet to give, and those
  /// that belong in the file.
  std::vector<int64_t> missing;
  std::vector<int64_t> wanted;
  /// By port: this rank's rows, until it sends them.
  std::vector<std::vector<std::byte>> own;
  /// The file stores one tensor after another, so all but the first wait here.
  std::vector<std::vector<std::byte>> waiting;
};

} // namespace memopt

#endif
