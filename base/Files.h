#ifndef MEMOPT_BASE_FILES_H
#define MEMOPT_BASE_FILES_H

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace memopt {

/// A file mapped for reading.
class MappedFile {
public:
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile &) = delete;
  MappedFile &operator=(const MappedFile &) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return contents; }
  std::string_view text() const;

  /// The given range, or an error that says `what` was expected there.
  std::span<const std::byte> range(int64_t offset, int64_t size,
                                   std::string_view what) const;

  const std::filesystem::path &name() const { return path; }
  /// Fails if the file's size has changed, since touching a page past its end
  /// would kill the process.
  void checkSize() const;
  /// Differs after each write to the file.
  int64_t changeStamp() const;

private:
  std::filesystem::path path;
  int descriptor = -1;
  std::span<const std::byte> contents;
};

/// A file that replaces its path only once it is complete and on disk.
class AtomicFile {
public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile &) = delete;
  AtomicFile &operator=(const AtomicFile &) = delete;
  ~AtomicFile();

  void write(const void *data, size_t size);
  /// Replaces bytes that were written.
  void patch(int64_t offset, std::string_view text);
  void commit();

private:
  void openPartial();
  [[noreturn]] void failToWrite() const;

  std::filesystem::path path;
  /// Empty where `path` is a device or a pipe, which is written directly.
  std::filesystem::path partial;
  int descriptor = -1;
};

/// The path that `name` stands for in the file `referrer`. It must lie in that
/// file's folder, or, if `referrer` is a link as in a Hugging Face cache, in
/// the folder of its target.
std::filesystem::path findBeside(const std::filesystem::path &referrer,
                                 const std::string &name);

/// Drops the pages of a range of a mapped file from this process's memory. They
/// are read again if they are touched.
void releasePages(std::span<const std::byte> mapped);

/// A hash, never 0, of a tensor's first and last bytes. It shows that a file
/// was written anew without reading all of it.
int64_t fingerprintOf(std::span<const std::byte> bytes);

void writeFile(const std::filesystem::path &path, std::string_view contents);

} // namespace memopt

#endif
