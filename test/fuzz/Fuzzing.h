#ifndef MEMOPT_TEST_FUZZING_H
#define MEMOPT_TEST_FUZZING_H

// What all fuzz targets share.

#include "base/Error.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <unistd.h>

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
#pragma GCC visibility push(default)
extern "C" {
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t maxSize);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t maxSize,
                               unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t firstSize,
                                 const uint8_t *second, size_t secondSize,
                                 uint8_t *out, size_t maxSize, unsigned seed);
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

namespace memopt::fuzz {

inline std::string_view asText(const uint8_t *data, size_t size) {
  return {reinterpret_cast<const char *>(data), size};
}

/// Gives a mutator's result to libFuzzer; 0 if it does not fit.
inline size_t copyOut(std::string_view bytes, uint8_t *out, size_t maxSize) {
  if (bytes.size() > maxSize)
    return 0;
  std::ranges::copy(bytes, out);
  return bytes.size();
}

/// A file in a folder of this process, for a reader that takes a path.
inline std::string writeScratch(std::string_view name, std::string_view bytes) {
  static const struct Folder {
    Folder() { create_directories(path); }
    ~Folder() {
      std::error_code ignored;
      remove_all(path, ignored);
    }
    std::filesystem::path path =
        std::filesystem::temp_directory_path() / concat("fuzz-", getpid());
  } folder;
  // Some file systems flush a file that is written over.
  remove(folder.path / name);
  std::ofstream(folder.path / name, std::ios::binary) << bytes;
  return folder.path / name;
}

/// Whether `read` accepted a file. A refusal that does not name it is a
/// finding, as is any exception but Error.
template <typename Reader>
bool accepts(const std::string &path, const Reader &read) {
  try {
    read();
    return true;
  } catch (const Error &error) {
    if (std::strstr(error.what(), path.c_str()))
      return false;
    std::cerr << "the refusal does not name the file: " << error.what() << "\n";
    std::abort();
  }
}

/// The choices of a mutator.
class Dice {
public:
  explicit Dice(unsigned seed) : engine(seed) {}

  int below(int64_t count) { return static_cast<int>(engine() % count); }
  auto &&pick(auto &&items) { return items[below(std::ssize(items))]; }

  /// A small number, or one at which sizes and their products overflow.
  int64_t integer() {
    if (below(3) > 0)
      return below(12) - 3;
    const uint64_t power = uint64_t{1} << below(64);
    const uint64_t near = power + below(3) - 1;
    return static_cast<int64_t>(below(4) == 0 ? -near : near);
  }

private:
  std::mt19937 engine;
};

} // namespace memopt::fuzz

#endif
