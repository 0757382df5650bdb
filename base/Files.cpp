#include "base/Files.h"

#include "base/Error.h"
#include "base/Random.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utility>

namespace memopt {

MappedFile::MappedFile(std::filesystem::path file)
    : path(std::move(file)),
      descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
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
  if (!regular || address == MAP_FAILED)
    close(descriptor);
  if (!regular)
    fail("cannot open ", path, ": it is not a file");
  if (address == MAP_FAILED)
    fail("cannot read ", path, ": ", std::strerror(reason));
  contents = {static_cast<const std::byte *>(address), size};
}

MappedFile::~MappedFile() {
  close(descriptor);
  if (!contents.empty())
    munmap(const_cast<std::byte *>(contents.data()), contents.size());
}

static struct stat statusOf(int descriptor, const std::filesystem::path &path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0)
    fail("cannot read ", path, ": ", std::strerror(errno));
  return status;
}

void MappedFile::checkSize() const {
  if (statusOf(descriptor, path).st_size != std::ssize(contents))
    fail(path, " was written anew while it was in use");
}

int64_t MappedFile::changeStamp() const {
  const timespec time = statusOf(descriptor, path).st_mtim;
  return time.tv_sec ^ (time.tv_nsec << 32);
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
  if (std::filesystem::is_other(path, ignored))
    descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  else
    openPartial();
  if (descriptor < 0)
    failToWrite();
}

/// The name is fixed, so that what a killed process left is used again and does
/// not fill the disk. The lock makes writers of one path take turns.
void AtomicFile::openPartial() {
  partial = path.string() + ".partial";
  while ((descriptor =
              open(partial.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
                   0666)) >= 0) {
    const bool isInterrupted =
        flock(descriptor, LOCK_EX) != 0 && errno == EINTR;
    struct stat opened{};
    struct stat named{};
    if (!isInterrupted && fstat(descriptor, &opened) == 0 &&
        stat(partial.c_str(), &named) == 0 && opened.st_ino == named.st_ino) {
      if (ftruncate(descriptor, 0) != 0)
        close(std::exchange(descriptor, -1));
      return;
    }
    close(descriptor);
  }
}

AtomicFile::~AtomicFile() {
  if (!partial.empty())
    unlink(partial.c_str());
  close(descriptor);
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

void AtomicFile::patch(int64_t offset, std::string_view text) {
  if (pwrite(descriptor, text.data(), text.size(), offset) != std::ssize(text))
    failToWrite();
}

void AtomicFile::commit() {
  if (partial.empty())
    return;
  if (fsync(descriptor) != 0 || rename(partial.c_str(), path.c_str()) != 0)
    failToWrite();
  partial.clear();
  // The new name outlives a power cut only once its folder is on disk too.
  const int folder = open(std::filesystem::absolute(path).parent_path().c_str(),
                          O_RDONLY | O_CLOEXEC);
  if (folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

void AtomicFile::failToWrite() const {
  fail("cannot write ", path, ": ", std::strerror(errno));
}

std::filesystem::path findBeside(const std::filesystem::path &referrer,
                                 const std::string &name) {
  using std::filesystem::path;
  const auto resolve = [&](const path &given) {
    std::error_code error;
    path real = weakly_canonical(absolute(given), error);
    if (error)
      fail(referrer, " names ", path(name), ": ", error.message());
    return real;
  };
  const auto leaves = [](const path &relative) {
    return relative.empty() || relative.is_absolute() ||
           *relative.lexically_normal().begin() == "..";
  };
  const path folder = absolute(referrer).parent_path();
  if (name.find('\0') == std::string::npos && !leaves(name))
    for (const path &root : {resolve(folder), resolve(referrer).parent_path()})
      if (!leaves(resolve(folder / name).lexically_relative(root)))
        return referrer.parent_path() / name;
  fail(referrer, " names ", path(name.c_str()),
       ", which is outside its folder");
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
