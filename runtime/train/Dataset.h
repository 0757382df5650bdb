#ifndef MEMOPT_TRAIN_DATASET_H
#define MEMOPT_TRAIN_DATASET_H

#include "executor/Executor.h"
#include "weights/Safetensors.h"

#include <functional>
#include <set>

namespace memopt {

/// The order of an epoch's rows, which depends on nothing else.
void shuffleRows(uint64_t seed, int64_t epoch, std::span<int64_t> order);

/// Whether an input can mark a row as one that only fills the batch.
bool canIgnoreRows(const Entry &entry);

/// Rows, with one tensor per input of a model.
class Dataset {
public:
  /// Of a safetensors file.
  explicit Dataset(const std::filesystem::path &path);
  /// Their data must outlive it.
  explicit Dataset(std::span<const HostTensor> given);

  int64_t rows() const { return rowCount; }
  /// Of the sizes and both ends of its tensors.
  const std::string &fingerprint() const { return ends; }
  /// Unlike its address, no later dataset has the same.
  uint64_t identity() const { return serial; }

  /// Whether it holds just the inputs of one run, rows or not.
  bool isOneBatchOf(const Entry &entry) const;

  /// Checks that it has rows, and the inputs too.
  void checkRows(const Entry &entry);
  /// Checks the name, shape, type and every index of each input, once.
  void check(const Entry &entry);

  /// The rows of one training step. An epoch takes each row once, so its last
  /// batch may be short.
  std::span<const int64_t> selectRows(int64_t step, int64_t batchRows,
                                      std::optional<uint64_t> shuffleSeed);

  /// The number of leading positions that matter in each of some rows; none if
  /// it does not say.
  std::vector<int64_t> lengthsOf(std::span<const int64_t> selected) const;

  /// One rank's rows of a batch of an input. A short batch is filled up with
  /// its own rows again; in an input of labels those hold the ignored value. A
  /// bucket takes the start of each row.
  void gatherInto(const Port &port, std::span<const int64_t> selected,
                  int64_t rank, std::span<std::byte> batch) const;

  /// Takes the bytes of a batch from an offset on.
  using PieceWriter = std::function<void(int64_t, std::span<const std::byte>)>;

  /// The same bytes, for a batch that is not in the host's memory.
  void gather(const Port &port, std::span<const int64_t> selected, int64_t rank,
              const PieceWriter &write) const;
  std::vector<std::byte> readWhole(const Port &port) const;

private:
  const StoredTensor *find(const std::string &name) const;
  void noticeChanges();
  void checkShape(const Port &port) const;
  void checkValues(const Port &port) const;
  void checkMarks(const Port &port) const;

  /// What messages call it.
  std::string label;
  std::optional<SafetensorsFile> file;
  std::map<std::string, StoredTensor> tensors;
  uint64_t serial;
  std::string ends;
  int64_t changed = 0;
  int64_t rowCount = 0;
  std::set<std::string> checked;
  std::vector<int64_t> order;
  std::optional<std::pair<uint64_t, int64_t>> orderKey;
};

} // namespace memopt

#endif
