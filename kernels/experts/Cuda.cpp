#include "kernels/CudaSource.h"
#include "kernels/dequantize/Decoder.h"
#include "kernels/experts/Tiles.h"

namespace memopt::codegen::experts {
namespace {

constexpr int64_t kGroupThreads = 1024;

void defineConstants(CudaSource &source, const ExpertsForm &form,
                     const ExpertTiles &tiles) {
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kIsOuter", form.isOuter},
           {"kPicks", form.picks},
           {"kExperts", form.experts},
           {"kThinDepth", form.thinDepth},
           {"kHasBias", form.bias >= 0},
           {"kIsReversed", form.isReversed},
           {"kIsBf16", form.dtype == DType::BF16},
           {"kMmaDepth", form.mmaDepth},
           {"kGroupThreads", kGroupThreads},
           {"kRows", tiles.rows},
           {"kColumns", tiles.columns},
           {"kStages", tiles.stages},
           {"kSharedBytes", tiles.measureShared()},
           {"kHasRoomForTwo", 2 * tiles.measureShared() < form.sharedBytes}})
    source.line("constexpr int ", name, " = ", value, ";");
  source.define("kTokens", form.tokens);
  source.define("kDepth", form.depth);
  source.define("kAllColumns", form.columns);
  const auto setMacro = [&](std::string_view name, const auto &value) {
    source.line("#undef ", name, "\n#define ", name, " ", value);
  };
  setMacro("IS_OUTER", form.isOuter);
  setMacro("ADDS_THIN", form.thinDepth > 0);
  setMacro("DECODES", form.encoded.has_value());
  setMacro("USES_WARP_GROUPS", tiles.usesWarpGroups ? "HAS_WARP_GROUPS" : "0");
}

void defineViews(CudaSource &source, int64_t result, const ExpertsForm &form) {
  source.defineView("Lhs", ExpertsForm::kLhs);
  source.defineView("Rhs", ExpertsForm::kRhs);
  source.defineView("Choices", ExpertsForm::kChoices);
  // An absent view is never used, but its name must exist.
  source.defineView("Bias", std::max(form.bias, 0));
  source.defineView("ThinLhs", std::max(form.thinLhs, 0));
  source.defineView("ThinRhs", std::max(form.thinRhs, 0));
  source.defineView("Result", result);
  source.line("using Workspace = View<", result + 1, ", int>;");
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  const ExpertsForm form(launch);
  const ExpertTiles tiles(form);
  const bool isTiled = form.mmaDepth > 0;
  require(launch.workspace &&
              bytesOf(*launch.workspace) >= tiles.measureWorkspace(form) &&
              (isTiled || !form.encoded),
          "the kernel of '", launch.kernel, "' was not chosen for a GPU");
  CudaSource source(launch, ExpertTiles::kThreads);
  source.defineIndex(reachOf(launch));
  defineConstants(source, form, tiles);
  defineViews(source, std::ssize(launch.inputs), form);
  if (form.encoded)
    defineDecoder(source, *form.encoded);
  source.line(getKernelText("ExpertsGroups"));
  if (isTiled)
    source.line(getKernelText("ExpertsTiles"));
  source.line(getKernelText(isTiled ? "ExpertsTiled" : "ExpertsPlain"));

  source.threads = kGroupThreads;
  source.dispatch(
      "group", (form.experts + 1) * kGroupThreads,
      "extern \"C\" __global__ void __launch_bounds__(kGroupThreads, 1)");
  source.threads = ExpertTiles::kThreads;
  const int64_t across = ceilDiv(form.columns, tiles.columns);
  const int64_t down = form.isOuter
                           ? form.experts * ceilDiv(form.depth, tiles.rows)
                           : tiles.countRowTiles(form);
  source.dispatch("multiply", down * across * source.threads,
                  isTiled ? "KERNEL(kResidentBlocks)" : "KERNEL(1)");
  source.functions.back().sharedBytes = tiles.measureShared();
  if (!form.isOuter)
    source.shortenGrid((form.experts + 2) * across);
  return source;
}

} // namespace memopt::codegen::experts
