#include "kernels/CudaSource.h"

#include <algorithm>

namespace memopt::codegen::sort {

std::optional<CudaSource> generate(const Launch &launch) {
  const Dimensions &shape = launch.inputs[0]->shape;
  const int64_t threads =
      std::min<int64_t>(ceilDiv(shape.back(), kWarp) * kWarp, 1024);
  CudaSource source(launch, threads);
  source.define("kColumns", shape.back());
  source.define("kDescending", flagAttribute(launch, "descending"));
  source.defineView("Keys", 0);
  source.defineView("Order", 1);
  source.line(getKernelText("Sort"));
  source.dispatch("sort", countElements(shape) / shape.back() * threads);
  return source;
}

} // namespace memopt::codegen::sort
