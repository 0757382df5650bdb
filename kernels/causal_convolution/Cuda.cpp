#include "kernels/CudaSource.h"
#include "kernels/causal_convolution/Contract.h"

namespace memopt::codegen::causal_convolution {
namespace {

using Form = CausalConvolutionForm;

constexpr int64_t kThreads = 128;

/// Long filters leave registers for fewer channels.
int64_t chooseWidth(const Launch &launch, const Form &form) {
  int64_t width = form.taps <= 8 ? 4 : 2;
  for (const auto &input : launch.inputs)
    while (width > 1 && input->shape.size() == 3 &&
           !hasAlignedPacks(*input, width))
      width /= 2;
  return width;
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  const Form form(launch);
  require(std::max(form.length, form.channels) <= INT32_MAX / 2,
          "a causal convolution is too large for a GPU");
  const bool isGradient = form.job != Form::Job::Output;
  const bool isOfFilter = form.job == Form::Job::FilterGradient;
  require(!isOfFilter || (launch.workspace && bytesOf(*launch.workspace) >=
                                                  form.measureWorkspace()),
          "a filter's gradient on a GPU needs its workspace");
  const int64_t width = chooseWidth(launch, form);
  // The input's gradient reads past its run, which then ends on a whole turn.
  const int64_t run = isOfFilter   ? Form::kSummedTokens
                      : isGradient ? 48 - (form.taps - 1)
                                   : 32;
  CudaSource source(launch, kThreads);
  source.defineInts({{"kBatch", form.batch},
                     {"kLength", form.length},
                     {"kChannels", form.channels},
                     {"kTaps", form.taps},
                     {"kHasSilu", form.hasSilu},
                     {"kIsGradient", isGradient},
                     {"kWidth", width},
                     {"kRun", run}});
  const int64_t results = std::ssize(launch.inputs);
  source.defineView("Input", Form::Signal);
  source.defineView("Filter", Form::Filter);
  source.defineView("Bias", Form::Bias);
  source.defineView("Positions", Form::Positions);
  source.defineView("Result", results);
  // An absent view is never used, but its name must exist.
  source.defineView("OutputGradient",
                    isGradient ? Form::OutputGradient : Form::Signal);
  source.defineView("BiasGradient", results + (isOfFilter ? 1 : 0));
  source.line("using Workspace = View<", isOfFilter ? results + 2 : 0,
              ", float>;");
  source.line(getKernelText("CausalConvolution"));

  const int64_t packs = form.channels / width;
  source.dispatch(isOfFilter   ? "differentiateFilter"
                  : isGradient ? "differentiateInput"
                               : "convolve",
                  form.batch * ceilDiv(form.length, run) * packs);
  source.shortenGrid(ceilDiv(packs, kThreads) + 1);
  if (isOfFilter)
    source.dispatch("addRuns", (form.taps + 1) * form.channels);
  return source;
}

} // namespace memopt::codegen::causal_convolution
