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

/// Neighbouring queries of one head, with the keys that any of them may see.
class QueryBlock {
public:
  QueryBlock(const Call &call, const AttentionForm &form, int64_t batch,
             int64_t head, int64_t first, int64_t count);

  /// The position of one of the queries in [batch, head, query].
  int64_t rowIndex(int64_t row) const {
    return headIndex * form.queries + first + row;
  }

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
  /// In [batch, head].
  int64_t headIndex;
};

} // namespace memopt::cpu

#endif
