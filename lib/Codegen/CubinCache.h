#ifndef MEMOPT_CODEGEN_CUBINCACHE_H
#define MEMOPT_CODEGEN_CUBINCACHE_H

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace memopt::codegen {

/// Keeps what NVRTC compiled in the folder that MEMOPT_KERNEL_CACHE names, if
/// it is set. Threads and processes may share the folder.
class CubinCache {
public:
  CubinCache();

  /// Compiles only if no undamaged result is kept.
  std::vector<uint8_t> compile(const std::string &source,
                               int architecture) const;

private:
  std::filesystem::path folder;
};

} // namespace memopt::codegen

#endif
