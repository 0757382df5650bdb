#include "Programs.h"

#include "core/ArenaChecker.h"
#include "format/Error.h"

#include <cmath>
#include <gtest/gtest.h>

namespace memopt {
namespace {

void check(Backend &backend, const Program &program) {
  const Entry &entry = *program.entries[0];
  runChecked(backend, program, entry,
             [&](const Step &step) { backend.runStep(entry, step); });
}

TEST(ArenaChecker, PoisonsWhatIsDeadAndKeepsWhatIsLive) {
  const Program program = makeSmallProgram();
  const Entry &entry = *program.entries[0];
  const auto backend = createCpuBackend(program);
  auto *arena = reinterpret_cast<float *>(backend->addressOf(entry, 0));
  std::fill_n(arena, 256, 1.0F);
  check(*backend, program);
  EXPECT_TRUE(std::isnan(arena[63]));
  EXPECT_EQ(arena[127], 64);
  EXPECT_TRUE(std::isnan(arena[128]));
}

TEST(ArenaChecker, CatchesAWritePastTheEnd) {
  const Program program = makeSmallProgram();
  const Entry &entry = *program.entries[0];
  entry.buffers[1]->size -= 4;
  const auto backend = createCpuBackend(program);
  EXPECT_THROW(check(*backend, program), Error);
}

} // namespace
} // namespace memopt
