#ifndef MEMOPT_KERNELS_SELECTIVE_SCAN_CONTRACT_H
#define MEMOPT_KERNELS_SELECTIVE_SCAN_CONTRACT_H

#include "kernels/Contract.h"

#include <algorithm>
#include <bit>

namespace memopt {

/// Mamba's scan over [batch, position, channel], or its gradient.
struct SelectiveScanForm {
  explicit SelectiveScanForm(const Launch &launch);

  /// Positions among the inputs. The last belongs to the gradient, whose
  /// outputs are in the order of the first five.
  enum Input : uint8_t {
    Signal,
    Step,
    Key,
    Query,
    Decay,
    Positions,
    OutputGradient
  };

  /// On a GPU, a channel's lanes lie in one warp, and each has a few features.
  static constexpr int64_t kFeaturesPerLane = 4;
  static constexpr int64_t kMostFeatures = 32 * kFeaturesPerLane;
  static constexpr int64_t kThreads = 256;

  int64_t countLanes() const {
    return std::max<int64_t>(static_cast<int64_t>(std::bit_ceil<uint64_t>(
                                 ceilDiv(features, kFeaturesPerLane))),
                             2);
  }
  /// Of each row of the batch.
  int64_t countBlocks() const {
    return ceilDiv(channels * countLanes(), kThreads);
  }
  /// The tokens between two saved states. Their sums must fit shared memory.
  int64_t countChunkTokens() const {
    return std::min<int64_t>(16, 96 / countLanes());
  }
  /// The gradient keeps those states, and each block's sums over its channels.
  int64_t countSavedStates() const {
    return batch * countBlocks() * ceilDiv(length, countChunkTokens()) *
           kThreads * kFeaturesPerLane;
  }
  int64_t measureWorkspace() const {
    return isGradient ? 4 * (countSavedStates() +
                             2 * batch * countBlocks() * length * features)
                      : 0;
  }

  bool isGradient = false;
  int64_t batch = 0;
  int64_t length = 0;
  int64_t channels = 0;
  /// Of each channel's state.
  int64_t features = 0;
};

} // namespace memopt

#endif
