#include "format/Files.h"

#include "format/Error.h"
#include "format/Random.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utility>

namespace memopt {

MappedFile::MappedFile(std::filesystem::path file) : path(std::move(file)) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    fail("cannot open ", path, ": ", std::strerror(errno));
  struct stat status{};
  const bool regular =
      fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = static_cast<size_t>(status.st_size);
  void *address = regular && size > 0 ? mmap(nullptr, size, PROT_READ,
                                             MAP_PRIVATE, descriptor, 0)
                                      : nullptr;
  const int reason = errno;
  close(descriptor);
  if (!regular)
    fail("cannot open ", path, ": it is not a file");
  if (address == MAP_FAILED)
    fail("cannot read ", path, ": ", std::strerror(reason));
  contents = {static_cast<const std::byte *>(address), size};
}

MappedFile::~MappedFile() {
  if (!contents.empty())
    munmap(const_cast<std::byte *>(contents.data()), contents.size());
}

std::string_view MappedFile::text() const {
  return {reinterpret_cast<const char *>(contents.data()), contents.size()};
}

std::span<const std::byte> MappedFile::range(int64_t offset, int64_t size,
                                             std::string_view what) const {
  const int64_t available = std::ssize(contents);
  if (offset < 0 || size < 0 || offset > available || size > available - offset)
    fail(path, " is cut short or corrupt: ", what, " needs ", size,
         " bytes at offset ", offset, ", and the file has ", available);
  return contents.subspan(offset, size);
}

AtomicFile::AtomicFile(std::filesystem::path file) : path(std::move(file)) {
  std::error_code ignored;
  if (!std::filesystem::is_other(path, ignored))
    partial = concat(path.string(), ".partial-", getpid());
  descriptor = open((partial.empty() ? path : partial).c_str(),
                    O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0)
    failToWrite();
}

AtomicFile::~AtomicFile() {
  close(descriptor);
  if (!partial.empty())
    unlink(partial.c_str());
}

void AtomicFile::write(const void *data, size_t size) {
  const auto *next = static_cast<const char *>(data);
  while (size > 0) {
    const ssize_t written = ::write(descriptor, next, size);
    if (written < 0 && errno == EINTR)
      continue;
    if (written < 0)
      failToWrite();
    next += written;
    size -= written;
  }
}

void AtomicFile::commit() {
  if (partial.empty())
    return;
  if (fsync(descriptor) != 0 || rename(partial.c_str(), path.c_str()) != 0)
    failToWrite();
  partial.clear();
}

void AtomicFile::failToWrite() const {
  fail("cannot write ", path, ": ", std::strerror(errno));
}

void releasePages(std::span<const std::byte> mapped) {
  const size_t lead =
      reinterpret_cast<uintptr_t>(mapped.data()) % getpagesize();
  if (!mapped.empty())
    madvise(const_cast<std::byte *>(mapped.data()) - lead, lead + mapped.size(),
            MADV_DONTNEED);
}

int64_t fingerprintOf(std::span<const std::byte> bytes) {
  const size_t count = std::min<size_t>(bytes.size(), 256);
  uint64_t hash = 0;
  for (const auto end : {bytes.first(count), bytes.last(count)})
    for (const std::byte byte : end)
      hash = mixBits(hash ^ static_cast<uint64_t>(byte));
  return static_cast<int64_t>(hash | 1U);
}

void writeFile(const std::filesystem::path &path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents.data(), contents.size());
  file.commit();
}

} // namespace memopt
