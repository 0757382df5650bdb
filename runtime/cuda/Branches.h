#ifndef MEMOPT_CUDA_BRANCHES_H
#define MEMOPT_CUDA_BRANCHES_H

#include "cuda/Device.h"
#include "executor/Lanes.h"

namespace memopt::cuda {

/// While a stream is recorded, makes each launch wait only for what Lanes says.
class Branches {
public:
  explicit Branches(CUstream stream) : stream(stream) {}

  void add(std::vector<Lanes::Access> accesses,
           const std::function<void()> &enqueue);
  /// Must come last, since a recording has one end.
  void join() {
    add({Lanes::kEverything}, [] {});
  }

private:
  CUstream stream;
  Lanes lanes;
  /// By launch, the nodes with which it ends.
  std::vector<std::vector<CUgraphNode>> ends;
};

} // namespace memopt::cuda

#endif
