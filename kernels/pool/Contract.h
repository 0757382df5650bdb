#ifndef MEMOPT_KERNELS_POOL_CONTRACT_H
#define MEMOPT_KERNELS_POOL_CONTRACT_H

#include "kernels/Windows.h"

namespace memopt {

/// A pool or its gradient. The choices, if any, are the second output of the
/// one and the second input of the other.
struct PoolForm : WindowForm {
  explicit PoolForm(const Launch &launch);

  bool isGradient = false;
  bool takesMaximum = false;
};

} // namespace memopt

#endif
