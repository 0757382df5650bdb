#ifndef MEMOPT_KERNELS_EXPERTS_CONTRACT_H
#define MEMOPT_KERNELS_EXPERTS_CONTRACT_H

#include "format/Quantization.h"
#include "kernels/Contract.h"

#include <optional>

namespace memopt {

constexpr std::string_view kExpertMatmul = "expert_matmul";
constexpr std::string_view kExpertOuter = "expert_outer";

/// Their number, and one more for no expert, fit an i16.
constexpr int64_t kMostExperts = 4096;
/// A GPU decodes quantized weights in runs of this many.
constexpr int64_t kDecodedRun = 32;

/// Each token has `picks` choices of an expert. A *pair* is a token with one of
/// its choices, and has a row in each operand.
///
/// `expert_matmul` multiplies each pair's row of `depth` by its expert's
/// [depth, columns]. `expert_outer` gives each expert such a matrix: the sum
/// over its pairs of the outer product of their rows.
struct ExpertsForm {
  explicit ExpertsForm(const Launch &launch);

  int64_t countPairs() const { return tokens * picks; }

  bool isOuter = false;
  int64_t tokens = 0;
  int64_t picks = 0;
  int64_t experts = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  /// Of the second product that `expert_matmul` may add; 0 if there is none.
  int64_t thinDepth = 0;
  DType dtype = DType::F32;
  /// Positions among the inputs, or -1.
  int bias = -1;
  int thinLhs = -1;
  int thinRhs = -1;
  static constexpr int kLhs = 0;
  static constexpr int kRhs = 1;
  static constexpr int kChoices = 2;

  /// Of weights that are decoded inside the product. The encoded matrix is
  /// [experts * columns, depth], or [experts * depth, columns] if `isReversed`.
  std::optional<QuantizedLayout> encoded;
  bool isReversed = false;

  /// What the card's tensor cores take; 0 for the kernel that uses none.
  int64_t mmaDepth = 0;
  bool hasWarpGroups = false;
  int64_t sharedBytes = 0;
};

} // namespace memopt

#endif
