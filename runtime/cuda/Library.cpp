#include "cuda/Library.h"

#include "base/Error.h"

#include <array>
#include <cstdlib>
#include <dlfcn.h>
#include <mutex>
#include <vector>

namespace memopt::cuda {
namespace {

std::string fileOf(Library library) {
  constexpr int kMajor = CUDA_VERSION / 1000;
  switch (library) {
  case Library::Driver:
    return "libcuda.so.1";
  case Library::Nvml:
    return "libnvidia-ml.so.1";
  case Library::Nvrtc:
    return concat("libnvrtc.so.", kMajor);
  case Library::Runtime:
    return concat("libcudart.so.", kMajor);
  case Library::CublasLt:
    return concat("libcublasLt.so.", kMajor);
  case Library::Nccl:
    return "libnccl.so.2";
  case Library::Cudnn:
    break;
  }
  return "libcudnn.so.9";
}

/// The folders that the user names come first, then the loader's own search,
/// toolkits, and the folders that this build took its headers from.
std::vector<std::string> searchPrefixes() {
  std::vector<std::string> prefixes;
  const auto addFolders = [&](const char *list) {
    std::istringstream folders(list);
    for (std::string folder; std::getline(folders, folder, ':');)
      prefixes.push_back(folder + "/");
  };
  // Unlike LD_LIBRARY_PATH, a process that is running can still set this.
  if (const char *list = std::getenv("MEMOPT_CUDA_LIBRARIES"))
    addFolders(list);
  prefixes.emplace_back();
  if (const char *home = std::getenv("CUDA_HOME"))
    prefixes.push_back(concat(home, "/lib64/"));
  prefixes.emplace_back("/usr/local/cuda/lib64/");
  addFolders(MEMOPT_CUDA_LIBRARY_DIRS);
  return prefixes;
}

void *search(Library library) {
  for (const std::string &prefix : searchPrefixes()) {
    void *handle = dlopen((prefix + fileOf(library)).c_str(), RTLD_NOW);
    if (!handle)
      continue;
    // NVRTC opens this by its bare name, which works once it is loaded.
    if (library == Library::Nvrtc)
      dlopen(concat(prefix, "libnvrtc-builtins.so.", CUDA_VERSION / 1000, ".",
                    CUDA_VERSION % 1000 / 10)
                 .c_str(),
             RTLD_NOW);
    return handle;
  }
  return nullptr;
}

} // namespace

void *tryToOpen(Library library) {
  static std::mutex mutex;
  static std::array<void *, static_cast<size_t>(Library::Cudnn) + 1> handles{};
  const std::scoped_lock lock(mutex);
  void *&handle = handles[static_cast<size_t>(library)];
  if (!handle)
    handle = search(library);
  return handle;
}

void *open(Library library) {
  void *handle = tryToOpen(library);
  if (!handle)
    fail("cannot load ", fileOf(library),
         "; install it, or add its folder to LD_LIBRARY_PATH");
  return handle;
}

void *findSymbol(Library library, const char *name) {
  void *symbol = dlsym(open(library), name);
  if (!symbol)
    fail(fileOf(library), " is too old: it lacks ", name);
  return symbol;
}

void checkDriver(CUresult result, const char *call) {
  if (result == CUDA_SUCCESS)
    return;
  const char *reason = nullptr;
  MEMOPT_FUNCTION(Driver, cuGetErrorString)(result, &reason);
  const std::string message =
      concat(call, " failed: ", reason ? reason : "unknown error");
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw DoesNotFit(message);
  throw Error(message);
}

} // namespace memopt::cuda
