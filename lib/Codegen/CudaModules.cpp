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
      if (!module.spare)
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
  struct Place {
    int32_t module;
    std::string name;
  };
  std::map<std::string, Place> places;
  // The module that takes the next kernel, and how many more it takes.
  std::map<bool, std::pair<int32_t, int32_t>> open;
  const auto addKernel = [&](const CudaSource &source) -> const Place & {
    const auto [known, isNew] = places.try_emplace(source.text);
    if (!isNew)
      return known->second;
    auto &[index, room] = open[source.isSpare];
    if (room == 0) {
      index = static_cast<int32_t>(program.modules.size());
      room = kKernelsPerModule;
      auto &module = program.modules.emplace_back(new format::ModuleT);
      module->source = concat(getKernelText("Philox"), getKernelText("Prelude"),
                              "#define PLANNED_ARCH ", architecture, "0\n");
      module->architecture = architecture;
      module->spare = source.isSpare;
    }
    --room;
    const std::string name = concat("k", places.size() - 1);
    program.modules[index]->source +=
        concat("\nnamespace ", name, " {\n",
               replaceAll(source.text, "NAME_", name + "_"), "}\n");
    return known->second = {index, name};
  };

  for (const auto &entry : program.entries) {
    for (Launch *launch : launchesOf(*entry)) {
      const std::optional<CudaSource> source = generateCuda(*launch);
      if (!source)
        continue;
      const Place &place = addKernel(*source);
      for (const CudaSource::Function &function : source->functions) {
        auto &dispatch = launch->dispatches.emplace_back(new format::DispatchT);
        dispatch->module_index = place.module;
        dispatch->function = concat(place.name, "_", function.suffix);
        dispatch->blocks = static_cast<uint32_t>(function.blocks);
        dispatch->threads = static_cast<uint32_t>(function.threads);
        dispatch->shared_bytes = static_cast<uint32_t>(function.sharedBytes);
        dispatch->extra_blocks = launch->slots > 0 ? function.extraBlocks : -1;
        dispatch->starts_early = true;
      }
    }
  }
  if (cuda::canCompile(architecture))
    compileModules(program);
}

} // namespace memopt::codegen
