#ifndef MEMOPT_CORE_WEIGHTS_H
#define MEMOPT_CORE_WEIGHTS_H

#include "core/Backend.h"
#include "core/Safetensors.h"

namespace memopt {

struct WeightOptions {
  /// A safetensors file, index or folder; "random"; or empty for the place
  /// where the imported model had them.
  std::string source;
  /// Searched when the imported model is no longer where it was.
  std::filesystem::path programFolder;
  uint64_t seed = 0;
};

bool isParameter(const Variable &variable);

/// Gives every variable its first value, and returns warnings for the user.
std::vector<std::string> initializeVariables(Backend &backend,
                                             const Program &program,
                                             const WeightOptions &options);

/// Converts and copies dense data in pieces, so that host memory stays small.
void uploadVariable(Backend &backend, const Variable &variable,
                    std::span<const std::byte> data, DType dtype);

void saveVariables(Backend &backend,
                   const std::vector<const Variable *> &variables,
                   const Metadata &metadata, const std::filesystem::path &path);

} // namespace memopt

#endif
