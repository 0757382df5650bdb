#include "kernels/CudaSource.h"
#include "kernels/pool/Contract.h"

#include <array>

namespace memopt::codegen::pool {

std::optional<CudaSource> generate(const Launch &launch) {
  constexpr int64_t kThreads = 256;
  const PoolForm form(launch);
  const int64_t width = packWidthOf(form.channels);
  const int64_t packs = form.channels / width;
  CudaSource source(launch, kThreads);
  source.define("kBatch", form.batch);
  source.define("kPositions", form.positions);
  source.define("kWindows", form.windows);
  source.define("kTaps", form.taps);
  source.define("kPacks", packs);
  source.define("kWidth", width);
  source.define("kTakesMaximum", form.takesMaximum);
  const std::array names = {"Depth", "Height", "Width"};
  int64_t threads = form.batch * packs;
  for (size_t index = 0; index < names.size(); ++index) {
    const WindowForm::Axis &axis = form.axes[index];
    const bool isPaired = axis.stride == 2;
    const int64_t cells =
        isPaired ? ceilDiv(axis.size + axis.padding, 2) : axis.size;
    threads *= form.isGradient ? cells : axis.windows;
    source.line("struct ", names[index],
                " { static constexpr int kSize = ", axis.size,
                ", kWindows = ", axis.windows, ", kTaps = ", axis.taps,
                ", kStride = ", axis.stride, ", kDilation = ", axis.dilation,
                ", kPadding = ", axis.padding, ", kCell = ", isPaired ? 2 : 1,
                ", kCells = ", cells, "; };");
  }
  source.defineIndex(threads);
  const int64_t pooled = form.isGradient ? 0 : 1;
  source.defineView("Image", form.isGradient ? std::ssize(launch.inputs) : 0);
  source.defineView("Pooled", pooled);
  source.defineView("Choices", pooled + (form.takesMaximum ? 1 : 0));
  source.line(getKernelText(form.isGradient ? "PoolGradient" : "Pool"));
  source.dispatch("pool", threads);
  return source;
}

} // namespace memopt::codegen::pool
