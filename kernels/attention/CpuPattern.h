#ifndef MEMOPT_KERNELS_ATTENTION_CPUPATTERN_H
#define MEMOPT_KERNELS_ATTENTION_CPUPATTERN_H

#include "cpu/Kernel.h"
#include "kernels/attention/Contract.h"

#include <limits>

namespace memopt::cpu {

/// The score of a key that its query does not see.
constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// Neighbouring keys, whose scores start at `column`.
struct KeyRun {
  int64_t first = 0;
  int64_t count = 0;
  int64_t column = 0;
};

/// One row of the batch, and where its tokens lie.
struct BatchRow {
  /// In the padded batch.
  int64_t index = 0;
  /// On the tensors' first two axes.
  int64_t group = 0;
  int64_t offset = 0;
  int64_t queries = 0;
  int64_t keys = 0;
};

/// With spans, each micro-batch ends with a row of its unused slots, which has
/// no keys.
std::vector<BatchRow> listRows(const Call &call, const AttentionForm &form);

/// Neighbouring queries of one head, with the keys that any of them may see.
class QueryBlock {
public:
  QueryBlock(const Call &call, const AttentionForm &form, const BatchRow &row,
             int64_t head, int64_t first, int64_t count);

  /// Applies the bias, causality, the window and the lists.
  void addBiases(const Matrix &scores) const;

  int64_t head;
  int64_t first;
  std::vector<KeyRun> runs;
  int64_t columns = 0;

private:
  void addKeys(int64_t begin, int64_t end);
  std::vector<int32_t> countListings(int64_t query) const;

  const Call &call;
  const AttentionForm &form;
  int64_t keys;
  /// In [batch, head].
  int64_t headIndex;
};

} // namespace memopt::cpu

#endif
