#ifndef MEMOPT_KERNELS_LINEAR_ATTENTION_CONTRACT_H
#define MEMOPT_KERNELS_LINEAR_ATTENTION_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

/// Linear attention or its gradient. Tensors are [batch, position, head,
/// feature], decays and rates [batch, position, head], and states [batch, head,
/// key feature, value feature].
struct LinearAttentionForm {
  explicit LinearAttentionForm(const Launch &launch);

  /// Positions among the inputs. The last two belong to the gradient, whose
  /// outputs are in the order of the first six.
  enum Input : uint8_t {
    Query,
    Key,
    Value,
    Decay,
    Rate,
    State,
    OutputGradient,
    LastStateGradient
  };

  /// A GPU's thread holds half as many numbers of the state in registers.
  static constexpr int64_t kMostKeyFeatures = 256;

  bool isGradient = false;
  bool isDelta = false;
  /// Whether decays have a last axis of key features.
  bool isByFeature = false;
  int64_t batch = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t keyHeads = 0;
  int64_t keySize = 0;
  int64_t valueSize = 0;
  float scale = 1;
  DType dtype = DType::F32;
  /// What the card has: the depth of its tensor cores' products for this type,
  /// 0 for none, and bytes for each block, 0 on the CPU.
  int64_t mmaDepth = 0;
  int64_t sharedBytes = 0;
};

} // namespace memopt

#endif
