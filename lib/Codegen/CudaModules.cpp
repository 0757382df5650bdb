#include "kernels/CudaSource.h"

#include "CubinCache.h"
#include "cuda/Toolkit.h"

#include <atomic>
#include <future>
#include <map>

namespace memopt::codegen {
namespace {

/// Modules compile in parallel, and each repeats the prelude.
constexpr int32_t kKernelsPerModule = 8;

std::string replaceAll(std::string text, std::string_view from,
                       const std::string &to) {
  for (size_t at = text.find(from); at != std::string::npos;
       at = text.find(from, at))
    text.replace(at, from.size(), to);
  return text;
}

void compileModules(Program &program) {
  const CubinCache cache;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < program.modules.size();
         index = next++) {
      format::ModuleT &module = *program.modules[index];
      module.cubin = cache.compile(module.source, module.architecture);
    }
  };
  std::vector<std::future<void>> helpers;
  for (unsigned core = 1; core < std::thread::hardware_concurrency(); ++core)
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void> &helper : helpers)
    helper.get();
}

} // namespace

void addCudaModules(Program &program, int architecture) {
  std::map<std::string, int32_t> numbers;
  const auto addKernel = [&](const std::string &text) {
    const auto [known, isNew] = numbers.emplace(text, numbers.size());
    const int32_t number = known->second;
    if (isNew && number % kKernelsPerModule == 0) {
      auto &module = program.modules.emplace_back(new format::ModuleT);
      module->source = concat(getKernelText("Philox"), getKernelText("Prelude"),
                              "#define PLANNED_ARCH ", architecture, "0\n");
      module->architecture = architecture;
    }
    if (isNew)
      program.modules.back()->source +=
          concat("\nnamespace k", number, " {\n",
                 replaceAll(text, "NAME_", concat("k", number, "_")), "}\n");
    return number;
  };

  for (const auto &entry : program.entries) {
    for (Launch *launch : launchesOf(*entry)) {
      const std::optional<CudaSource> source = generateCuda(*launch);
      if (!source)
        continue;
      const int32_t number = addKernel(source->text);
      for (const CudaSource::Function &function : source->functions) {
        auto &dispatch = launch->dispatches.emplace_back(new format::DispatchT);
        dispatch->module_index = number / kKernelsPerModule;
        dispatch->function = concat("k", number, "_", function.suffix);
        dispatch->blocks = static_cast<uint32_t>(function.blocks);
        dispatch->threads = static_cast<uint32_t>(source->threads);
      }
    }
  }
  if (cuda::canCompile(architecture))
    compileModules(program);
}

} // namespace memopt::codegen
