// Specializes our own attention kernels for a launch.

#include "kernels/CudaSource.h"

#include "base/Random.h"
#include "kernels/attention/Tiles.h"

#include <array>
#include <cmath>

namespace memopt::codegen::attention {
namespace {

constexpr int64_t kThreads = 128;

/// How the blocks of a tiled kernel share out their tiles; see
/// AttentionOwners.cu.
struct Owners {
  Owners(const AttentionForm &form, const AttentionTiles &sizes) {
    const bool ownKeys = sizes.ownsKeys();
    heads = form.groups * (ownKeys ? form.keyHeads : form.heads);
    // Each packed row ends in a tile of its own, as do the unused slots.
    tiles = form.isPacked()
                ? form.slots / sizes.own + form.batch + 1
                : ceilDiv(ownKeys ? form.keys : form.queries, sizes.own);
    constexpr int64_t kMostParts = 4;
    constexpr int64_t kLeastSteps = 8;
    const bool hasGlobals =
        form.blockSize > 0 || (ownKeys && form.keys > form.queries);
    const bool isSparse = form.window > 0 || form.blockSize > 0;
    if (!sizes.usesWarpGroups || sizes.keyDepth + sizes.valueDepth != 128 ||
        form.isPacked() || form.causal || (isSparse && !hasGlobals))
      return;
    const int64_t most = (ownKeys ? form.queries : form.keys) / sizes.own;
    const int64_t usual =
        isSparse ? std::max<int64_t>(
                       std::llround(form.countKeysVisited()) / sizes.own, 1)
                 : most;
    // Sharing pays while a part has more steps than fall to each of the blocks
    // that an H100's multiprocessors hold at once.
    const int64_t ofQueries = form.isGradient ? 3 : 4;
    const int64_t resident = 132 * (ownKeys ? 2 : ofQueries);
    const auto pays = [&](int64_t steps) {
      return steps >= kLeastSteps && steps * resident / usual >= heads * tiles;
    };
    while (parts < kMostParts && pays(most / (2 * parts)))
      parts *= 2;
    if (parts > 1)
      shared = isSparse ? std::min<int64_t>(tiles, 2) : tiles;
  }

  int64_t countBlocks() const {
    return ceilDiv(heads * (tiles + shared * (parts - 1)), parts) * parts;
  }

  int64_t heads = 0;
  int64_t tiles = 0;
  int64_t parts = 1;
  int64_t shared = 0;
};

bool biasVariesByQuery(const Launch &launch, const AttentionForm &form) {
  return form.bias >= 0 && launch.inputs[form.bias]->strides[2] != 0;
}

void defineConstants(CudaSource &source, const Launch &launch,
                     const AttentionForm &form) {
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kBatch", form.batch},
           {"kGroups", form.groups},
           {"kSlots", form.slots},
           {"kIsPacked", form.isPacked()},
           {"kHeads", form.heads},
           {"kKeyHeads", form.keyHeads},
           {"kQueries", form.queries},
           {"kKeys", form.keys},
           {"kKeySize", form.keySize},
           {"kValueSize", form.valueSize},
           {"kCausal", form.causal},
           {"kHasBias", form.bias >= 0},
           {"kHasSinks", form.sinks >= 0},
           {"kBiasVariesByQuery", biasVariesByQuery(launch, form)},
           {"kWindow", form.window},
           {"kAhead", form.ahead},
           {"kBlockSize", form.blockSize},
           {"kListLength", form.listLength},
           {"kEveryBlock", AttentionForm::kEveryBlock},
           {"kIsBf16", form.dtype == DType::BF16},
           {"kMmaDepth", form.mmaDepth},
           {"kDrawsPerQuery", form.drawsPerQuery()},
           {"kDropThreshold", dropThreshold(form.dropout)}})
    source.define(name, value);
  for (const auto &[name, value] :
       {std::pair("kScale", double{form.scale}),
        std::pair("kSoftcap", double{form.softcap}),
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
  source.defineView("Sinks", std::max(form.sinks, 0));
  for (const auto &[name, position] :
       {std::pair("Blocks", form.blocks), std::pair("Spans", form.spans)}) {
    if (position >= 0)
      source.defineView(name, position);
    else
      source.line("using ", name, " = View<0, int>;");
  }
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

void addTexts(CudaSource &source, std::initializer_list<const char *> parts) {
  for (const char *part : parts)
    source.line(getKernelText(concat("Attention", part)));
}

void addPlainKernels(CudaSource &source, const AttentionForm &form) {
  addTexts(source,
           {"Rows", "Pattern", "", form.isGradient ? "Backward" : "Forward"});
  source.dispatch(form.isGradient ? "queries" : "forward",
                  form.groups * form.heads * form.slots * kWarp);
  if (form.isGradient)
    source.dispatch("keys", form.groups * form.keyHeads * kWarp *
                                (form.isPacked() ? form.slots : form.keys));
}

/// Each has a namespace for its own sizes.
void addTiledKernel(CudaSource &source, const AttentionForm &form,
                    const AttentionTiles &tiles) {
  using Job = AttentionTiles::Job;
  const Owners owners(form, tiles);
  source.threads = tiles.threads();
  source.line("namespace job", static_cast<int>(tiles.job), " {");
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kThreads", tiles.threads()},
           {"kOwn", tiles.own},
           {"kStep", tiles.step},
           {"kStages", tiles.stages},
           {"kSlices", tiles.slices},
           {"kKeyDepth", tiles.keyDepth},
           {"kValueDepth", tiles.valueDepth},
           {"kIsSwizzled", tiles.isSwizzled},
           {"kSharedBytes", tiles.measureShared()},
           {"kSumsKeys", tiles.job != Job::Values},
           {"kSumsValues", tiles.job != Job::Keys},
           {"kPackedTiles", owners.tiles},
           {"kParts", owners.parts},
           {"kSharedTiles", owners.shared}})
    source.line("constexpr int ", name, " = ", value, ";");
  source.line("#undef USES_WARP_GROUPS\n#define USES_WARP_GROUPS ",
              tiles.usesWarpGroups ? "HAS_WARP_GROUPS" : "0");
  const bool isForward = tiles.job == Job::Output;
  addTexts(source, {"Rows", "Pattern", "Tiles", "WarpProducts", "GroupProducts",
                    "Dropout", "Owners", "Steps",
                    tiles.ownsKeys() ? "TiledKeys"
                    : isForward      ? "TiledForward"
                                     : "TiledQueries"});
  constexpr std::array kNames = {"forward", "queries", "keys", "keys",
                                 "values"};
  if (tiles.job == Job::Values)
    source.line("INLINE void values(const Arguments &all) { keys(all); }");
  source.dispatch(
      kNames.at(static_cast<size_t>(tiles.job)),
      owners.countBlocks() * tiles.threads(),
      concat("KERNEL(kResident", tiles.ownsKeys() ? "Key" : "Query", "Blocks)",
             owners.parts > 1 ? concat(" CLUSTER(", owners.parts, ")") : ""));
  source.functions.back().sharedBytes = tiles.measureShared();
  source.shortenGrid(owners.heads * (form.batch + 2));
  source.line("}");
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  const AttentionForm form(launch);
  if (std::max(form.slots, form.keys) > INT32_MAX / 2)
    fail("attention over ", form.keys, " keys is too long for a GPU");
  CudaSource source(launch, kThreads);
  source.isSpare = form.usesCudnn;
  defineConstants(source, launch, form);
  defineViews(source, std::ssize(launch.inputs), form);
  const bool isLean = !biasVariesByQuery(launch, form) &&
                      form.blockSize % AttentionForm::kTileRows == 0;
  if (form.isTiled || form.usesCudnn)
    for (const AttentionTiles &tiles : planTiles(form, isLean))
      addTiledKernel(source, form, tiles);
  if (source.functions.empty())
    addPlainKernels(source, form);
  return source;
}

} // namespace memopt::codegen::attention
