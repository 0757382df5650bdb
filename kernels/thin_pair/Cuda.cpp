#include "kernels/CudaSource.h"

#include "kernels/thin_pair/Contract.h"

namespace memopt::codegen::thin_pair {

std::optional<CudaSource> generate(const Launch &launch) {
  constexpr int64_t kColumnsOfWarp = 64;
  const ThinPairForm form(launch);
  require(launch.workspace &&
              bytesOf(*launch.workspace) >= form.measureWorkspace(),
          "a pair of thin products lacks its workspace");
  require(std::max(form.rows, form.columns) <= INT32_MAX / 64,
          "a product is too large for a GPU");
  CudaSource source(launch,
                    ThinPairForm::kStripColumns / kColumnsOfWarp * kWarp);
  source.defineInts({{"kRows", form.rows},
                     {"kColumns", form.columns},
                     {"kRank", form.rank},
                     {"kStrips", form.countStrips()},
                     {"kBands", form.countBands()},
                     {"kIsTransposed", form.isTransposed},
                     {"kIsBf16", launch.inputs[0]->dtype == DType::BF16}});
  int64_t position = 0;
  for (const char *name :
       {"Matrix", "ByColumn", "ByRow", "ForRows", "ForColumns", "Workspace"})
    source.defineView(name, position++);
  source.line(getKernelText("ThinPair"));
  source.dispatch("multiply",
                  form.countStrips() * form.countBands() * source.threads,
                  "KERNEL(kResidentBlocks)");
  source.dispatch("addParts", (form.rows + form.columns) * form.rank);
  return source;
}

} // namespace memopt::codegen::thin_pair
