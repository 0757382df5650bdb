#include "kernels/CudaSource.h"

namespace memopt::codegen {

#define MEMOPT_FAMILY(name)                                                    \
  namespace name {                                                             \
  std::optional<CudaSource> generate(const Launch &launch);                    \
  }
#include "CudaFamilies.inc"

std::optional<CudaSource> generateCuda(const Launch &launch) {
  const std::string_view family = kernels::contractOf(launch.kernel).family;
#define MEMOPT_FAMILY(name)                                                    \
  if (family == #name)                                                         \
    return name::generate(launch);
#include "CudaFamilies.inc"
  return std::nullopt;
}

} // namespace memopt::codegen
