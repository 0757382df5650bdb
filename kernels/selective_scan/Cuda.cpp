#include "kernels/CudaSource.h"
#include "kernels/selective_scan/Contract.h"

namespace memopt::codegen::selective_scan {

std::optional<CudaSource> generate(const Launch &launch) {
  using Form = SelectiveScanForm;
  const Form form(launch);
  require(std::max(form.length, form.channels) <= INT32_MAX / 2,
          "a selective scan is too large for a GPU");
  require(!form.isGradient || (launch.workspace && bytesOf(*launch.workspace) >=
                                                       form.measureWorkspace()),
          "a selective scan's gradient on a GPU needs its workspace");
  CudaSource source(launch, Form::kThreads);
  source.defineInts({{"kBatch", form.batch},
                     {"kLength", form.length},
                     {"kChannels", form.channels},
                     {"kFeatures", form.features},
                     {"kIsGradient", form.isGradient},
                     {"kLanes", form.countLanes()},
                     {"kWidth", Form::kFeaturesPerLane},
                     {"kBlocks", form.countBlocks()},
                     {"kChunk", form.countChunkTokens()}});
  const int64_t results = std::ssize(launch.inputs);
  source.defineView("Input", Form::Signal);
  source.defineView("Step", Form::Step);
  source.defineView("Key", Form::Key);
  source.defineView("Query", Form::Query);
  source.defineView("Decay", Form::Decay);
  source.defineView("Positions", Form::Positions);
  source.defineView("Result", results);
  // An absent view is never used, but its name must exist.
  source.defineView("OutputGradient",
                    form.isGradient ? Form::OutputGradient : Form::Signal);
  source.line("using Workspace = View<", std::ssize(source.views) - 1,
              ", float>;");
  source.line(getKernelText("SelectiveScan"));
  const int64_t threads = form.batch * form.countBlocks() * Form::kThreads;
  if (!form.isGradient) {
    source.dispatch("scan", threads);
    return source;
  }
  source.define("kSavedStates", form.countSavedStates());
  source.defineView("StepGradient", results + Form::Step);
  source.defineView("KeyGradient", results + Form::Key);
  source.defineView("QueryGradient", results + Form::Query);
  source.defineView("DecayGradient", results + Form::Decay);
  source.line(getKernelText("SelectiveScanGradient"));
  source.dispatch("differentiate", threads);
  source.dispatch("addBlocks", 2 * form.batch * form.length * form.features);
  source.shortenGrid();
  return source;
}

} // namespace memopt::codegen::selective_scan
