// Specializes our own attention kernels for a launch.

#include "CudaSource.h"

#include "format/AttentionForm.h"
#include "format/Random.h"

namespace memopt::codegen {
namespace {

constexpr int64_t kThreads = 128;
/// The queries or keys that a block of the tiled kernels owns.
constexpr int64_t kTileRows = 64;

void defineConstants(CudaSource &source, const Launch &launch,
                     const AttentionForm &form) {
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kBatch", form.batch},
           {"kHeads", form.heads},
           {"kKeyHeads", form.keyHeads},
           {"kQueries", form.queries},
           {"kKeys", form.keys},
           {"kKeySize", form.keySize},
           {"kValueSize", form.valueSize},
           {"kIsGradient", form.isGradient},
           {"kCausal", form.causal},
           {"kHasBias", form.bias >= 0},
           {"kBiasVariesByQuery",
            form.bias >= 0 && launch.inputs[form.bias]->strides[2] != 0},
           {"kWindow", form.window},
           {"kBlockSize", form.blockSize},
           {"kListLength", form.listLength},
           {"kEveryBlock", AttentionForm::kEveryBlock},
           {"kIsBf16", form.dtype == DType::BF16},
           {"kMmaDepth", integerAttribute(launch, "mma_depth")},
           {"kDrawsPerQuery", form.drawsPerQuery()},
           {"kDropThreshold", dropThreshold(form.dropout)}})
    source.define(name, value);
  for (const auto &[name, value] :
       {std::pair("kScale", double{form.scale}),
        std::pair("kGain", 1 / (1 - form.dropout)),
        std::pair("kHiddenBias", double{kHiddenBias})})
    source.line("constexpr float ", name, " = ", std::hexfloat, value, ";");
}

void defineViews(CudaSource &source, int64_t results,
                 const AttentionForm &form) {
  source.defineView("Query", AttentionForm::Query);
  source.defineView("Key", AttentionForm::Key);
  source.defineView("Value", AttentionForm::Value);
  // An absent view is never used, but its name must exist.
  source.defineView("Bias", std::max(form.bias, 0));
  source.defineView("RandomKeys", std::max(form.randomKeys, 0));
  if (form.blocks >= 0)
    source.defineView("Blocks", form.blocks);
  else
    source.line("using Blocks = View<0, int>;");
  source.line("using MeanSlopes = View<", form.isGradient ? results + 3 : 0,
              ", float>;");
  const int64_t output =
      form.isGradient ? int64_t{AttentionForm::Output} : results;
  source.defineView("Output", output);
  source.defineView("LogSumExp", output + 1);
  if (!form.isGradient)
    return;
  source.defineView("OutputGradient", AttentionForm::OutputGradient);
  source.defineView("QueryGradient", results);
  source.defineView("KeyGradient", results + 1);
  source.defineView("ValueGradient", results + 2);
}

} // namespace

CudaSource generateAttention(const Launch &launch) {
  const AttentionForm form(launch);
  if (std::max(form.queries, form.keys) > INT32_MAX / 2)
    fail("attention over ", form.keys, " keys is too long for a GPU");
  CudaSource source(launch, kThreads);
  defineConstants(source, launch, form);
  defineViews(source, std::ssize(launch.inputs), form);
  source.line(getKernelText("AttentionPattern"));

  const bool isTiled = integerAttribute(launch, "tiled") != 0;
  if (isTiled)
    source.line(
        "#undef USES_WARP_GROUPS\n#define USES_WARP_GROUPS ",
        form.keySize == 64 ? "HAS_WARP_GROUPS\n" : "0\n",
        getKernelText("AttentionTiles"), getKernelText("AttentionWarpProducts"),
        getKernelText("AttentionGroupProducts"),
        getKernelText("AttentionDropout"), getKernelText("AttentionSteps"));
  else
    source.line(getKernelText("Attention"));
  source.line(getKernelText(concat("Attention", isTiled ? "Tiled" : "",
                                   form.isGradient ? "Backward" : "Forward")));

  const auto threadsFor = [&](int64_t heads, int64_t positions) {
    return form.batch * heads *
           (isTiled ? ceilDiv(positions, kTileRows) * kThreads
                    : positions * kWarp);
  };
  source.dispatch(form.isGradient ? "queries" : "forward",
                  threadsFor(form.heads, form.queries),
                  isTiled ? "kResidentQueryBlocks" : "1");
  if (form.isGradient)
    source.dispatch("keys", threadsFor(form.keyHeads, form.keys));
  return source;
}

} // namespace memopt::codegen
