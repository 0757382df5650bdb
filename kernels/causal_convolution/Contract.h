#ifndef MEMOPT_KERNELS_CAUSAL_CONVOLUTION_CONTRACT_H
#define MEMOPT_KERNELS_CAUSAL_CONVOLUTION_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

/// A short filter for each channel over [batch, position, channel], or one of
/// its two gradients.
struct CausalConvolutionForm {
  explicit CausalConvolutionForm(const Launch &launch);

  /// Positions among the inputs. The last belongs to the gradients.
  enum Input : uint8_t { Signal, Filter, Bias, Positions, OutputGradient };
  enum class Job : uint8_t { Output, InputGradient, FilterGradient };

  /// A GPU's thread holds a few numbers for each in registers.
  static constexpr int64_t kMostTaps = 16;
  /// The tokens of each partial sum of the filter's gradient, on a GPU.
  static constexpr int64_t kSummedTokens = 128;

  int64_t measureWorkspace() const {
    return job == Job::FilterGradient
               ? 4 * batch * ceilDiv(length, kSummedTokens) * (taps + 1) *
                     channels
               : 0;
  }

  Job job = Job::Output;
  int64_t batch = 0;
  int64_t length = 0;
  int64_t channels = 0;
  int64_t taps = 0;
  bool hasSilu = false;
};

} // namespace memopt

#endif
