#include "cuda/Kernel.h"

#include "base/Error.h"

#include <future>

namespace memopt::cuda {
namespace {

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

class GeneratedKernels final : public KernelProvider {
public:
  GeneratedKernels(Device &device, const Program &program) : device(device) {
    const int architecture = device.gpu().architecture;
    std::vector<std::future<std::vector<uint8_t>>> cubins;
    cubins.reserve(program.modules.size());
    for (const auto &module : program.modules)
      cubins.push_back(std::async(std::launch::async, [&] {
        return runsOn(*module, architecture)
                   ? module->cubin
                   : compileToCubin(module->source, architecture);
      }));
    for (auto &cubin : cubins) {
      CUmodule &module = modules.emplace_back();
      MEMOPT_DRIVER(cuModuleLoadData, &module, cubin.get().data());
      cleanups.add(MEMOPT_FUNCTION(Driver, cuModuleUnload), module);
    }
  }

  Kernel prepare(const Launch &launch) override {
    std::vector<CUfunction> functions;
    for (const auto &dispatch : launch.dispatches)
      MEMOPT_DRIVER(cuModuleGetFunction, &functions.emplace_back(),
                    modules[dispatch->module_index],
                    dispatch->function.c_str());
    for (CUfunction function : functions)
      reserveStackFor(function);
    return [this, functions, &launch](std::span<Address> addresses) {
      // The one argument is a struct that holds the array of addresses.
      void *argument = static_cast<void *>(addresses.data());
      for (size_t index = 0; index < functions.size(); ++index) {
        const format::DispatchT &dispatch = *launch.dispatches[index];
        MEMOPT_DRIVER(cuLaunchKernel, functions[index], dispatch.blocks, 1, 1,
                      dispatch.threads, 1, 1, 0, device.stream(), &argument,
                      nullptr);
      }
    };
  }

  const void *sharedState() const override { return nullptr; }

private:
  Device &device;
  Cleanups cleanups;
  std::vector<CUmodule> modules;
};

} // namespace

std::unique_ptr<KernelProvider> createGeneratedKernels(Device &device,
                                                       const Program &program) {
  return std::make_unique<GeneratedKernels>(device, program);
}

} // namespace memopt::cuda
