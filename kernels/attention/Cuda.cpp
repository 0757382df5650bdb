// Specializes our own attention kernels for a launch.

#include "kernels/CudaSource.h"

#include "base/Random.h"
#include "kernels/attention/Contract.h"

namespace memopt::codegen::attention {
namespace {

constexpr int64_t kThreads = 128;
constexpr int64_t kTileRows = AttentionForm::kTileRows;

/// How the blocks of a tiled kernel share out their tiles; see
/// AttentionOwners.cu.
struct Owners {
  Owners(const AttentionForm &form, bool ownKeys)
      : heads(form.batch * (ownKeys ? form.keyHeads : form.heads)),
        tiles(ceilDiv(ownKeys ? form.keys : form.queries, kTileRows)) {
    constexpr int64_t kMostParts = 4;
    constexpr int64_t kLeastSteps = 8;
    const bool hasGlobals =
        form.blockSize > 0 || (ownKeys && form.keys > form.queries);
    const bool isSparse = form.window > 0 || form.blockSize > 0;
    if (form.keySize != 64 || form.causal || (isSparse && !hasGlobals))
      return;
    const int64_t most = (ownKeys ? form.queries : form.keys) / kTileRows;
    const int64_t usual =
        isSparse ? std::max<int64_t>(form.countKeysVisited() / kTileRows, 1)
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

  int64_t heads;
  int64_t tiles;
  int64_t parts = 1;
  int64_t shared = 0;
};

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
           {"kMmaDepth", form.mmaDepth},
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

void addPlainKernels(CudaSource &source, const AttentionForm &form) {
  source.line(getKernelText("Attention"),
              getKernelText(form.isGradient ? "AttentionBackward"
                                            : "AttentionForward"));
  source.dispatch(form.isGradient ? "queries" : "forward",
                  form.batch * form.heads * form.queries * kWarp);
  if (form.isGradient)
    source.dispatch("keys", form.batch * form.keyHeads * form.keys * kWarp);
}

void addTiledKernels(CudaSource &source, const AttentionForm &form) {
  const Owners queries(form, false);
  const Owners keys(form, true);
  source.define("kQueryParts", queries.parts);
  source.define("kSharedQueryTiles", queries.shared);
  source.define("kKeyParts", keys.parts);
  source.define("kSharedKeyTiles", keys.shared);
  source.line("#undef USES_WARP_GROUPS\n#define USES_WARP_GROUPS ",
              form.keySize == 64 ? "HAS_WARP_GROUPS" : "0");
  for (const char *part :
       {"Tiles", "WarpProducts", "GroupProducts", "Dropout", "Owners", "Steps",
        form.isGradient ? "TiledBackward" : "TiledForward"})
    source.line(getKernelText(concat("Attention", part)));
  const auto dispatch = [&](const char *suffix, const Owners &owners,
                            const char *resident) {
    source.dispatch(
        suffix, owners.countBlocks() * kThreads,
        concat("KERNEL(", resident, ")",
               owners.parts > 1 ? concat(" CLUSTER(", owners.parts, ")") : ""));
  };
  dispatch(form.isGradient ? "queries" : "forward", queries,
           "kResidentQueryBlocks");
  if (form.isGradient)
    dispatch("keys", keys, "kResidentKeyBlocks");
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  const AttentionForm form(launch);
  if (form.usesCudnn)
    return std::nullopt;
  if (std::max(form.queries, form.keys) > INT32_MAX / 2)
    fail("attention over ", form.keys, " keys is too long for a GPU");
  CudaSource source(launch, kThreads);
  defineConstants(source, launch, form);
  defineViews(source, std::ssize(launch.inputs), form);
  source.line(getKernelText("AttentionPattern"));
  if (form.isTiled)
    addTiledKernels(source, form);
  else
    addPlainKernels(source, form);
  return source;
}

} // namespace memopt::codegen::attention
