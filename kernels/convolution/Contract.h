#ifndef MEMOPT_KERNELS_CONVOLUTION_CONTRACT_H
#define MEMOPT_KERNELS_CONVOLUTION_CONTRACT_H

#include "kernels/Windows.h"

namespace memopt {

/// A convolution, or the gradient of its image or of its filter.
struct ConvolutionForm : WindowForm {
  explicit ConvolutionForm(const Launch &launch);

  /// The position of the view that the launch writes.
  static constexpr int kResult = 2;

  /// Positions among the launch's views.
  int image = 0;
  int filter = 1;
  int output = kResult;
  int64_t filters = 0;
  int64_t groups = 0;
};

} // namespace memopt

#endif
