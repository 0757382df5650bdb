#include "cuda/HostMemory.h"
#include "base/Error.h"
#include "base/Files.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace memopt {
namespace {

using Files = std::vector<std::pair<std::string, std::string>>;

cuda::HostMemory measure(const Files &files) {
  const std::filesystem::path root =
      concat(testing::TempDir(), "host-", getpid());
  for (const auto &[name, contents] : files) {
    create_directories((root / name).parent_path());
    writeFile(root / name, contents);
  }
  const cuda::HostMemory memory(root);
  remove_all(root);
  return memory;
}

TEST(HostMemory, IsWithinTheLimitOfAnyGroupAbove) {
  const cuda::HostMemory memory =
      measure({{"proc/meminfo", "MemAvailable: 1024 kB\n"},
               {"proc/self/cgroup", "0::/job/step\n"},
               {"sys/fs/cgroup/job/step/memory.max", "max\n"},
               {"sys/fs/cgroup/job/memory.max", "4096\n"}});
  EXPECT_EQ(memory.total, 4096);
  EXPECT_EQ(memory.available, 4096);
}

TEST(HostMemory, ReadsAContainersGroupOfTheFirstVersion) {
  const cuda::HostMemory memory =
      measure({{"proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 2 kB\n"},
               {"proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/a\n"},
               {"sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n"}});
  EXPECT_EQ(memory.total, 8192);
  EXPECT_EQ(memory.available, 2048);
}

} // namespace
} // namespace memopt
