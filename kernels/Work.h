#ifndef MEMOPT_KERNELS_WORK_H
#define MEMOPT_KERNELS_WORK_H

#include "format/Program.h"

namespace memopt {

/// The least that any kernel would have to do for a launch. Copies and
/// collectives have none, since they can hide behind other launches.
struct Work {
  explicit Work(const Launch &launch);

  /// At the rates of the program's target.
  double floorSeconds(const Program &program) const;

  /// Each operand read once, and each result written once.
  double bytes = 0;
  /// Those of products only.
  double flops = 0;
  bool isHalf = false;
};

} // namespace memopt

#endif
