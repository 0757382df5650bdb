#include "Programs.h"

#include "base/Error.h"
#include "executor/ArenaChecker.h"

#include <cmath>
#include <gtest/gtest.h>

namespace memopt {
namespace {

void check(Backend &backend, const Program &program) {
  const Entry &entry = *program.entries[0];
  runChecked(backend, program, entry, {},
             [&](const Step &step) { backend.runStep(entry, step); });
}

TEST(ArenaChecker, PoisonsWhatIsDeadAndKeepsWhatIsLive) {
  const Program program = makeSmallProgram();
  const Entry &entry = *program.entries[0];
  Peers alone;
  const auto backend = createCpuBackend(program, alone);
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
  Peers alone;
  const auto backend = createCpuBackend(program, alone);
  EXPECT_THROW(check(*backend, program), Error);
}

/// Sends the input away, and awaits that after the running sums, which go to
/// `offset`.
Program makeSendingProgram(std::string_view send, int64_t offset) {
  Program program = makeSmallProgram();
  program.host_bytes = 256;
  Entry &entry = *program.entries[0];
  entry.buffers[1]->offset = offset;
  entry.buffers.emplace_back(new format::BufferT{.size = 256, .on_host = true});
  for (const std::string_view kernel : {send, kAwait}) {
    Launch launch;
    launch.kernel = kernel;
    launch.inputs.push_back(std::make_unique<View>(*entry.inputs[0]->view));
    (kernel == send ? launch.outputs : launch.inputs)
        .emplace_back(new View(*entry.inputs[0]->view))
        ->buffer = 2;
    const auto position =
        kernel == send ? entry.instructions.begin() : entry.instructions.end();
    (*entry.instructions.emplace(position, new format::InstructionT))
        ->operation.Set(std::move(launch));
  }
  return program;
}

TEST(ArenaChecker, CatchesTheReuseOfASourceThatIsStillBeingCopied) {
  for (const auto &[send, offset] :
       {std::pair(kSpill, 0), std::pair(kSpill, 256), std::pair(kAllReduce, 0),
        std::pair(kAllReduce, 256)}) {
    const Program program = makeSendingProgram(send, offset);
    Peers alone;
    const auto backend = createCpuBackend(program, alone);
    std::fill_n(
        reinterpret_cast<float *>(backend->addressOf(*program.entries[0], 0)),
        64, 1.0F);
    if (offset == 0) {
      EXPECT_THROW(check(*backend, program), Error);
    } else {
      EXPECT_NO_THROW(check(*backend, program));
    }
  }
}

} // namespace
} // namespace memopt
