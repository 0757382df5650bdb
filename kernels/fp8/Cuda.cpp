#include "kernels/dequantize/Decoder.h"
#include "kernels/fp8/Contract.h"

namespace memopt::codegen::fp8 {

std::optional<CudaSource> generate(const Launch &launch) {
  constexpr int64_t kTile = 128;
  // Each thread of the second kernel reads one peak.
  constexpr int64_t kThreads = RoundWeightForm::kPeaks;
  const RoundWeightForm form(launch);
  const bool isNf4 = form.layout && form.layout->isNf4();
  CudaSource source(launch, kThreads);
  source.line(getKernelText("Fp8"));
  source.defineView("Codes", 1);
  source.define("kRows", form.rows);
  source.define("kColumns", form.columns);
  source.define("kRowStride", launch.inputs[0]->strides[0]);
  source.defineInts({{"kTile", kTile},
                     {"kIsTransposed", form.isTransposed},
                     {"kPeakStep", isNf4 ? kNf4Block : kFp8Run}});
  source.defineView("Stored", 0);
  source.defineView("Scale", 2);
  source.defineView("Workspace", 3);
  if (form.layout)
    defineDecoder(source, *form.layout);
  source.line("#define IS_ENCODED ", form.layout ? 1 : 0);
  source.line("#define IS_NF4 ", isNf4 ? 1 : 0);
  source.line(getKernelText("RoundWeight"));
  source.line("#undef IS_ENCODED\n#undef IS_NF4");
  source.dispatch("findPeaks", RoundWeightForm::kPeaks * kThreads);
  source.dispatch("roundWeight", ceilDiv(form.rows, kTile) *
                                     ceilDiv(form.columns, kTile) * kThreads);
  return source;
}

} // namespace memopt::codegen::fp8
