#include "CubinCache.h"

#include "cuda/Toolkit.h"
#include "format/Checksum.h"
#include "format/Files.h"

#include "llvm/Support/CachePruning.h"

#include <cstdlib>
#include <cstring>

namespace memopt::codegen {
namespace {

constexpr uint64_t kMostBytes = 1024 * kMiB;

/// An entry is a cubin, and then this, which also ties it to its key.
uint64_t sealOf(std::string_view key, std::span<const uint8_t> cubin) {
  return Checksum().add(key).add(std::as_bytes(cubin)).value();
}

std::optional<std::vector<uint8_t>> readEntry(const std::filesystem::path &path,
                                              std::string_view key) {
  try {
    const MappedFile file(path);
    const std::string_view entry = file.text();
    uint64_t seal = 0;
    if (entry.size() <= sizeof(seal))
      return std::nullopt;
    std::vector<uint8_t> cubin(entry.begin(), entry.end() - sizeof(seal));
    std::memcpy(&seal, &entry[cubin.size()], sizeof(seal));
    if (seal != sealOf(key, cubin))
      return std::nullopt;
    return cubin;
  } catch (const Error &) {
    return std::nullopt;
  }
}

void writeEntry(const std::filesystem::path &path, std::string_view key,
                std::span<const uint8_t> cubin) {
  const uint64_t seal = sealOf(key, cubin);
  AtomicFile file(path);
  file.write(cubin.data(), cubin.size());
  file.write(&seal, sizeof(seal));
  file.commit();
}

} // namespace

CubinCache::CubinCache() {
  const char *name = std::getenv("MEMOPT_KERNEL_CACHE");
  if (!name || !*name)
    return;
  folder = name;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    fail("cannot make ", folder,
         ", which MEMOPT_KERNEL_CACHE names: ", error.message());
  llvm::CachePruningPolicy policy;
  policy.Expiration = {};
  policy.MaxSizeBytes = kMostBytes;
  llvm::pruneCache(folder.string(), policy);
}

std::vector<uint8_t> CubinCache::compile(const std::string &source,
                                         int architecture) const {
  if (folder.empty())
    return cuda::compileToCubin(source, architecture);
  const std::string key =
      concat(cuda::describeCompilation(architecture), "\n", source);
  // LLVM prunes only the files whose names start so.
  const std::filesystem::path path =
      folder / concat("llvmcache-", Checksum().add(key).value());
  if (std::optional<std::vector<uint8_t>> kept = readEntry(path, key))
    return std::move(*kept);
  std::vector<uint8_t> cubin = cuda::compileToCubin(source, architecture);
  writeEntry(path, key, cubin);
  return cubin;
}

} // namespace memopt::codegen
