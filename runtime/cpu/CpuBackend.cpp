#include "cpu/Kernel.h"
#include "executor/Backend.h"
#include "executor/HostArena.h"

#include <chrono>
#include <cstring>
#include <map>

namespace memopt {

#define MEMOPT_FAMILY(name)                                                    \
  namespace cpu::name {                                                        \
  void run(const Call &call);                                                  \
  }
#include "Families.inc"

namespace {

using Kernel = void (*)(const cpu::Call &);

Kernel findKernel(const Launch &launch) {
  static const std::map<std::string_view, Kernel> families = {
#define MEMOPT_FAMILY(name) {#name, cpu::name::run},
#include "Families.inc"
  };
  return families.at(kernels::contractOf(launch.kernel).family);
}

class CpuBackend final : public Backend {
public:
  CpuBackend(const Program &program, Peers &peers)
      : Backend(program, peers),
        arenaBytes(std::max<int64_t>(program.arena_bytes, 1)),
        host(program, peers, {.bytes = arenaBytes, .maySwap = true}),
        arena(arenaBytes) {
    if (arena.bytes.empty())
      throw DoesNotFit(concat("the host cannot provide the program's arena of ",
                              describeBytes(arenaBytes),
                              "; compile it with a smaller --budget"));
  }

  std::string name() const override {
    return concat("cpu (", threads.size(), " threads)");
  }
  MemoryUse memoryUse() override { return {arenaBytes, false}; }

  Address addressOf(const Variable &variable) override {
    return startOf(variable.on_host) + variable.offset;
  }
  Address addressOf(const Entry &entry, int32_t index) override {
    const format::BufferT &buffer = *entry.buffers[index];
    return startOf(buffer.on_host) + buffer.offset;
  }
  std::span<std::byte> reach(const Variable &variable) override {
    return {addressOf(variable), static_cast<size_t>(bytesOf(variable))};
  }
  const HostArena &hostArena() const override { return host; }

  void write(Address to, std::span<const std::byte> data) override {
    std::memcpy(to, data.data(), data.size());
  }
  void read(Address from, std::span<std::byte> data) override {
    std::memcpy(data.data(), from, data.size());
  }
  void fill(Address to, int64_t count, std::byte value) override {
    std::memset(to, static_cast<int>(value), count);
  }

  void run(const Entry &entry, const Usage &usage) override {
    for (const Step &step : stepsOf(entry, usage))
      runStep(entry, step);
  }

  std::vector<double> runTimed(const Entry &entry,
                               std::span<const Step> steps) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds;
    for (const Step &step : steps) {
      const Clock::time_point start = Clock::now();
      runStep(entry, step);
      seconds.push_back(
          std::chrono::duration<double>(Clock::now() - start).count());
    }
    return seconds;
  }

  void runStep(const Entry &entry, const Step &step) override {
    peers().checkAlive();
    const Launch &launch = *step.launch;
    const auto bind = [&](const auto &views) {
      std::vector<cpu::Tensor> tensors;
      tensors.reserve(views.size());
      for (const auto &view : views)
        tensors.push_back({view.get(),
                           Backend::addressOf(entry, *view, step.turn),
                           shiftOf(*view, step.turn, peers().rank())});
      return tensors;
    };
    findKernel(launch)({launch, bind(launch.inputs), bind(launch.outputs),
                        threads, peers(), step.used});
  }

private:
  Address startOf(bool isOnHost) const {
    return (isOnHost ? host.bytes() : arena.bytes).data();
  }

  int64_t arenaBytes;
  HostArena host;
  Reservation arena;
  cpu::ThreadPool threads;
};

} // namespace

std::unique_ptr<Backend> createCpuBackend(const Program &program,
                                          Peers &peers) {
  return std::make_unique<CpuBackend>(program, peers);
}

} // namespace memopt
