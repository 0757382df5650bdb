#ifndef MEMOPT_TRANSFORMS_ADAPT_LORATARGETS_H
#define MEMOPT_TRANSFORMS_ADAPT_LORATARGETS_H

#include "Linears.h"

namespace memopt {

struct LoraSize {
  /// Fails unless both are in range.
  void check() const;
  double scale() const { return alpha / static_cast<double>(rank); }

  int64_t rank = 0;
  double alpha = 0;
};

/// The layers that `--lora-targets` chooses. Fails for a target that names
/// none.
struct LoraTargets {
  LoraTargets(graph::EntryOp entry, llvm::ArrayRef<std::string> texts,
              const LoraSize &usual);

  /// PEFT wraps a module once for each weight of experts, the first innermost.
  std::string findWrapper(const Experts &layer) const;

  std::vector<std::pair<Linear, LoraSize>> linears;
  std::vector<std::pair<Experts, LoraSize>> experts;
};

} // namespace memopt

#endif
