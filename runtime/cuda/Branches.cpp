#include "cuda/Branches.h"

#include <algorithm>

namespace memopt::cuda {

// CUDA 12 and 13 give the plain names of these two functions other arguments.
void Branches::add(std::vector<Lanes::Access> accesses,
                   const std::function<void()> &enqueue) {
  std::vector<CUgraphNode> before;
  for (const int64_t launch : lanes.add(std::move(accesses)))
    for (CUgraphNode node : ends[launch])
      if (!std::ranges::count(before, node))
        before.push_back(node);
  MEMOPT_DRIVER(cuStreamUpdateCaptureDependencies_v2, stream, before.data(),
                nullptr, before.size(), CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  enqueue();
  CUstreamCaptureStatus status{};
  const CUgraphNode *nodes = nullptr;
  const CUgraphEdgeData *edges = nullptr;
  size_t count = 0;
  MEMOPT_DRIVER(cuStreamGetCaptureInfo_v3, stream, &status, nullptr, nullptr,
                &nodes, &edges, &count);
  ends.emplace_back(nodes, nodes + count);
}

} // namespace memopt::cuda
