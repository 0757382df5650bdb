#ifndef MEMOPT_TEST_PROGRAMS_H
#define MEMOPT_TEST_PROGRAMS_H

#include "format/Program.h"

namespace memopt {

/// One entry that takes running sums of 64 floats at offset 0 into offset 256.
inline Program makeSmallProgram() {
  Program program;
  program.version = kProgramVersion;
  program.arena_bytes = 1024;
  Entry &entry = *program.entries.emplace_back(new Entry);
  entry.name = "train";
  const auto makeView = [](int32_t buffer) {
    return std::make_unique<View>(
        View{.buffer = buffer, .shape = {64}, .strides = {1}});
  };
  for (const int32_t buffer : {0, 1}) {
    entry.buffers.emplace_back(
        new format::BufferT{.offset = buffer * kAlignment, .size = 256});
    auto &ports = buffer == 0 ? entry.inputs : entry.outputs;
    ports.emplace_back(new Port)->name = "x";
    ports.back()->view = makeView(buffer);
  }
  Launch launch;
  launch.kernel = "cumsum";
  launch.inputs.emplace_back(makeView(0))->operand = "input";
  launch.outputs.emplace_back(makeView(1))->operand = "result";
  launch.attributes.emplace_back(
      new format::AttributeT{.name = "reverse", .kind = AttributeKind::Flag});
  entry.instructions.emplace_back(new format::InstructionT)
      ->operation.Set(std::move(launch));
  return program;
}

} // namespace memopt

#endif
