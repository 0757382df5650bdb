#include "kernels/CudaSource.h"
#include "kernels/linear_attention/Tiles.h"

namespace memopt::codegen::linear_attention {
namespace {

using Form = LinearAttentionForm;

void defineConstants(CudaSource &source, const LinearTiles &tiles) {
  const Form &form = tiles.form;
  source.defineInts({{"kBatch", form.batch},
                     {"kLength", form.length},
                     {"kHeads", form.heads},
                     {"kKeyHeads", form.keyHeads},
                     {"kKeySize", form.keySize},
                     {"kValueSize", form.valueSize},
                     {"kIsDelta", form.isDelta},
                     {"kIsByFeature", form.isByFeature},
                     {"kIsGradient", form.isGradient},
                     {"kIsBf16", form.dtype == DType::BF16},
                     {"kMmaDepth", form.mmaDepth},
                     {"kKeyDepth", tiles.keyDepth},
                     {"kValueDepth", tiles.valueDepth},
                     {"kChunk", tiles.chunk},
                     {"kChunkCount", tiles.countChunks()},
                     {"kStages", tiles.stages}});
  source.line("constexpr float kScale = ", std::hexfloat, double{form.scale},
              ";");
}

void defineViews(CudaSource &source, const Launch &launch, const Form &form) {
  // The forward pass never uses the gradient's views, but their names exist.
  const int64_t outputGradient =
      form.isGradient ? Form::OutputGradient : Form::Value;
  using Named = std::pair<std::string_view, int64_t>;
  for (const auto &[name, position] :
       {Named("Query", Form::Query), Named("Key", Form::Key),
        Named("Value", Form::Value), Named("OutputGradient", outputGradient)}) {
    source.defineView(name, position);
    source.define(
        concat("kIs", name, "Aligned"),
        hasAlignedPacks(*source.views[position], 16 / sizeOf(form.dtype)));
  }
  source.defineView("Decay", Form::Decay);
  source.defineView("Rate", Form::Rate);
  for (const auto &[name, position] :
       {Named("FirstState", Form::State),
        Named("LastStateGradient",
              form.isGradient ? Form::LastStateGradient : Form::State)}) {
    source.defineView(name, position);
    source.define(concat("k", name, "Stride"),
                  source.views[position]->strides.back());
  }
  const int64_t results = std::ssize(launch.inputs);
  const int64_t workspace = results + std::ssize(launch.outputs);
  source.defineView("Result", results + (form.isGradient ? Form::Value : 0));
  source.defineView("FinalState", workspace - 1);
  source.defineView("Workspace", workspace);
  for (const auto &[name, position] :
       {Named("QueryGradient", Form::Query), Named("KeyGradient", Form::Key),
        Named("DecayGradient", Form::Decay), Named("RateGradient", Form::Rate)})
    source.defineView(name, results + (form.isGradient ? position : 0));
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  const Form form(launch);
  const LinearTiles tiles(form);
  require(form.length <= INT32_MAX / 2, "linear attention over ", form.length,
          " tokens is too long for a GPU");
  require(launch.workspace &&
              bytesOf(*launch.workspace) >= tiles.measureWorkspace(),
          "linear attention on a GPU needs its workspace");
  CudaSource source(launch, tiles.threads());
  defineConstants(source, tiles);
  defineViews(source, launch, form);
  for (const char *part : {"Tiles", "Chunks", "Sweeps", "Gradients",
                           form.isByFeature ? "FeatureDecays" : "HeadDecays"})
    source.line(getKernelText(concat("Linear", part)));
  source.line("static_assert(sizeof(Prepared) == ", tiles.measurePrepared(),
              " && sizeof(Saved) == ", tiles.measureSaved(), ");");

  const auto dispatch = [&](const std::string &function, int64_t blocks,
                            std::string_view memory, int64_t bytes,
                            std::string_view header = "KERNEL(1)") {
    source.line("static_assert(sizeof(", memory, ") <= ", bytes, ");");
    source.dispatch(function, blocks * tiles.threads(), header);
    source.functions.back().sharedBytes = bytes;
  };
  dispatch("prepare", tiles.countChunkBlocks(), "AllPrepareMemory",
           tiles.measurePrepare());
  source.shortenGrid(form.heads);
  dispatch("sweep", tiles.countSweepBlocks(), "Stage[kStages]",
           tiles.stages * tiles.measureStage());
  if (form.isGradient) {

    dispatch("gradients", tiles.countChunkBlocks(), "AllGradientMemory",
             tiles.measureGradients(), "KERNEL(kResidentBlocks)");
    source.shortenGrid(form.heads);
  }
  return source;
}

} // namespace memopt::codegen::linear_attention
