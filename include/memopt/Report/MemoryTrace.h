#ifndef MEMOPT_REPORT_MEMORYTRACE_H
#define MEMOPT_REPORT_MEMORYTRACE_H

#include "memopt/Dialect/Exec/Ops.h"

namespace memopt {

/// What lies where in the device's transient region as an entry runs. A loop is
/// traced for one turn, which takes the time of all.
struct MemoryTrace {
  explicit MemoryTrace(exec::EntryOp entry);

  struct Span {
    exec::BufferOp buffer;
    int64_t bytes = 0;
    /// It is live for the launches from `first` up to, and not with, `end`.
    size_t first = 0;
    size_t end = 0;

    bool covers(size_t launch) const { return first <= launch && launch < end; }
  };

  std::vector<Span> spans;
  /// By launch: the predicted time of the kernels up to its end.
  std::vector<double> times;
  size_t peakLaunch = 0;
};

} // namespace memopt

#endif
