#include "cuda/Kernel.h"

#include "base/Error.h"
#include "kernels/fp8/Contract.h"

#include <bit>
#include <future>

namespace memopt::cuda {
namespace {

/// It brought clusters of blocks, and kernels that start early.
constexpr int kHopper = 90;

/// A cubin runs on later minor versions of its own major version.
bool runsOn(const format::ModuleT &module, int architecture) {
  return !module.cubin.empty() &&
         module.architecture / 10 == architecture / 10 &&
         module.architecture <= architecture;
}

/// The driver would do this at the first launch, after the budget was checked.
void reserveStackFor(CUfunction function) {
  int needed = 0;
  MEMOPT_DRIVER(cuFuncGetAttribute, &needed, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
                function);
  size_t reserved = 0;
  MEMOPT_DRIVER(cuCtxGetLimit, &reserved, CU_LIMIT_STACK_SIZE);
  if (static_cast<size_t>(needed) > reserved)
    MEMOPT_DRIVER(cuCtxSetLimit, CU_LIMIT_STACK_SIZE, needed);
}

int64_t countBlocks(const format::DispatchT &dispatch, const Launch &launch,
                    int64_t used) {
  if (launch.slots == 0 || dispatch.extra_blocks < 0)
    return dispatch.blocks;
  return std::min<int64_t>(dispatch.blocks,
                           ceilDiv(dispatch.blocks * used, launch.slots) +
                               dispatch.extra_blocks);
}

void refuseFp8(const Program &program, const Gpu &gpu) {
  for (const auto &entry : program.entries)
    for (const Launch *launch : launchesOf(*entry))
      if (launch->kernel == "fp8_matmul")
        fail("the program has products in FP8, which needs sm_89 or later, and "
             "the ",
             gpu.name, " is sm_", gpu.architecture,
             "; compile it without --precision=fp8");
}

class GeneratedKernels final : public KernelProvider {
public:
  GeneratedKernels(Device &device, const Program &program)
      : device(device), modules(program.modules.size()) {
    const int architecture = device.gpu().architecture;
    if (architecture < kFirstFp8Architecture)
      refuseFp8(program, device.gpu());
    for (const auto &module : program.modules)
      cubins.push_back(std::async(
          module->spare ? std::launch::deferred : std::launch::async,
          [&module, architecture] {
            return runsOn(*module, architecture)
                       ? module->cubin
                       : compileToCubin(module->source, architecture);
          }));
  }

  Kernel prepare(const Launch &launch) override {
    std::vector<CUfunction> functions;
    functions.reserve(launch.dispatches.size());
    for (const auto &dispatch : launch.dispatches)
      functions.push_back(load(*dispatch));
    return
        [this, functions, &launch](std::span<Address> addresses, int64_t used) {
          // The one argument is a struct that holds this array.
          arguments.assign(addresses.begin(), addresses.end());
          arguments.push_back(std::bit_cast<Address>(used));
          void *argument = static_cast<void *>(arguments.data());
          for (size_t index = 0; index < functions.size(); ++index) {
            const format::DispatchT &dispatch = *launch.dispatches[index];
            start(functions[index], dispatch,
                  countBlocks(dispatch, launch, used), argument);
          }
        };
  }

  const void *sharedState() const override { return nullptr; }

private:
  void start(CUfunction function, const format::DispatchT &dispatch,
             int64_t blocks, void *argument) {
    CUlaunchAttribute early{
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value = {.programmaticStreamSerializationAllowed = 1}};
    const bool isEarly =
        dispatch.starts_early && device.gpu().architecture >= kHopper;
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = dispatch.threads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = dispatch.shared_bytes,
                                .hStream = device.stream(),
                                .attrs = &early,
                                .numAttrs = isEarly ? 1U : 0U};
    MEMOPT_DRIVER(cuLaunchKernelEx, &config, function, &argument, nullptr);
  }

  CUfunction load(const format::DispatchT &dispatch) {
    CUmodule &module = modules[dispatch.module_index];
    if (!module) {
      MEMOPT_DRIVER(cuModuleLoadData, &module,
                    cubins[dispatch.module_index].get().data());
      cleanups.add(MEMOPT_FUNCTION(Driver, cuModuleUnload), module);
    }
    CUfunction function = nullptr;
    MEMOPT_DRIVER(cuModuleGetFunction, &function, module,
                  dispatch.function.c_str());
    reserveStackFor(function);
    // Otherwise clusters crowd on some multiprocessors, and leave others idle.
    if (device.gpu().architecture >= kHopper)
      MEMOPT_DRIVER(cuFuncSetAttribute, function,
                    CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                    CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING);
    const Gpu &gpu = device.gpu();
    require(dispatch.shared_bytes <= gpu.sharedBytes, "a kernel needs ",
            describeBytes(dispatch.shared_bytes), " of shared memory, and ",
            gpu.name, " has ", describeBytes(gpu.sharedBytes),
            "; compile the program for this card");
    if (dispatch.shared_bytes > 0)
      MEMOPT_DRIVER(cuFuncSetAttribute, function,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    static_cast<int>(dispatch.shared_bytes));
    return function;
  }

  Device &device;
  Cleanups cleanups;
  std::vector<std::future<std::vector<uint8_t>>> cubins;
  std::vector<CUmodule> modules;
  std::vector<Address> arguments;
};

} // namespace

std::unique_ptr<KernelProvider> createGeneratedKernels(Device &device,
                                                       const Program &program) {
  return std::make_unique<GeneratedKernels>(device, program);
}

} // namespace memopt::cuda
