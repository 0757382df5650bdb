#include "cpu/Kernel.h"
#include "executor/Backend.h"

#include <chrono>
#include <cstring>
#include <map>
#include <sys/mman.h>

namespace memopt {
namespace {

using Kernel = void (*)(const cpu::Call &);

/// Here a copy ends at once.
void runCopy(const cpu::Call &call) {
  std::memcpy(call.outputs[0].data, call.inputs[0].data,
              bytesOf(*call.inputs[0].view));
}

/// A collective does too.
void runCollective(const cpu::Call &call) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const cpu::Tensor &input = call.inputs[index];
    const cpu::Tensor &output = call.outputs[index];
    const std::span from(input.data, bytesOf(*input.view));
    const std::span to(output.data, bytesOf(*output.view));
    if (call.launch.kernel == kAllGather)
      call.peers.allGather(from, to);
    else
      call.peers.sum(from, to, input.view->dtype);
  }
}

Kernel findKernel(const std::string &name) {
  static const std::map<std::string, Kernel> kernels = {
      {"all_gather", runCollective},
      {"all_reduce", runCollective},
      {"attention", cpu::runAttention},
      {"attention_grad", cpu::runAttention},
      {"await", [](const cpu::Call &) {}},
      {"concat", cpu::runConcat},
      {"convolution", cpu::runConvolution},
      {"cumsum", cpu::runCumulativeSum},
      {"dequantize", cpu::runDequantize},
      {"fetch", runCopy},
      {"filter_grad", cpu::runConvolution},
      {"fused", cpu::runFused},
      {"gather", cpu::runGather},
      {"matmul", cpu::runMatmul},
      {"pool", cpu::runPool},
      {"pool_grad", cpu::runPool},
      {"recurrence", cpu::runRecurrence},
      {"recurrence_grad", cpu::runRecurrence},
      {"reduce_scatter", runCollective},
      {"scatter_add", cpu::runScatterAdd},
      {"spill", runCopy},
      {"squared_norm", cpu::runSquaredNorm},
      {"transposed_convolution", cpu::runConvolution},
  };
  const auto found = kernels.find(name);
  if (found == kernels.end())
    fail("the program needs the kernel '", name, "', which this memopt lacks");
  return found->second;
}

class CpuBackend final : public Backend {
public:
  CpuBackend(const Program &program, Peers &peers)
      : Backend(peers), arenaBytes(std::max<int64_t>(program.arena_bytes, 1)),
        hostStart(checkedSum(arenaBytes, kAlignment) / kAlignment * kAlignment),
        size(checkedSum(hostStart, program.host_bytes)) {
    for (const auto &entry : program.entries)
      for (const Launch *launch : launchesOf(*entry))
        if (launch->kernel != kEmit)
          findKernel(launch->kernel);
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
      throw DoesNotFit(concat("the host cannot provide the program's arena of ",
                              describeBytes(size),
                              "; compile it with a smaller --budget"));
    arena = static_cast<Address>(memory);
  }
  ~CpuBackend() override { munmap(arena, size); }

  std::string name() const override {
    return concat("cpu (", threads.size(), " threads)");
  }
  MemoryUse memoryUse() override { return {arenaBytes, false}; }

  Address addressOf(const Variable &variable) override {
    return arena + (variable.on_host ? hostStart : 0) + variable.offset;
  }
  Address addressOf(const Entry &entry, int32_t index) override {
    const format::BufferT &buffer = *entry.buffers[index];
    return arena + (buffer.on_host ? hostStart : 0) + buffer.offset;
  }

  void write(Address to, std::span<const std::byte> data) override {
    std::memcpy(to, data.data(), data.size());
  }
  void read(Address from, std::span<std::byte> data) override {
    std::memcpy(data.data(), from, data.size());
  }
  void fill(Address to, int64_t count, std::byte value) override {
    std::memset(to, static_cast<int>(value), count);
  }

  void run(const Entry &entry) override {
    for (const Step &step : stepsOf(entry))
      runStep(entry, step);
  }

  std::vector<double> runTimed(const Entry &entry) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds;
    for (const Step &step : stepsOf(entry)) {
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
    findKernel(launch.kernel)(
        {launch, bind(launch.inputs), bind(launch.outputs), threads, peers()});
  }

private:
  int64_t arenaBytes;
  /// The host's arena follows the device's.
  int64_t hostStart;
  int64_t size;
  Address arena = nullptr;
  cpu::ThreadPool threads;
};

} // namespace

std::unique_ptr<Backend> createCpuBackend(const Program &program,
                                          Peers &peers) {
  return std::make_unique<CpuBackend>(program, peers);
}

} // namespace memopt
