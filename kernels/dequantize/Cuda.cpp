#include "kernels/CudaSource.h"
#include "kernels/dequantize/Contract.h"

namespace memopt::codegen::dequantize {

std::optional<CudaSource> generate(const Launch &launch) {
  constexpr int64_t kThreads = 256;
  constexpr int64_t kPacksPerThread = 4;
  const DequantizeForm layout(launch);
  const int64_t width =
      std::min(packWidthOf(layout.count), packWidthOf(layout.blockSize));
  CudaSource source(launch, kThreads);
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kIsInt8", layout.encoding == Encoding::Int8},
           {"kHasGroups", layout.encoding == Encoding::Nf4},
           {"kCount", layout.count},
           {"kBlockSize", layout.blockSize},
           {"kScaleGroup", kScaleGroup},
           {"kScales", layout.scales},
           {"kGroupScales", layout.groupScales},
           {"kBook", layout.book},
           {"kMeanScale", layout.meanScale},
           {"kWidth", width},
           {"kChunks", kPacksPerThread}})
    source.define(name, value);
  source.line("constexpr float kInt8Step = ", std::hexfloat, kInt8Step, ";");
  std::string book;
  for (const float value : getScaleBook())
    book += concat(std::hexfloat, value, ", ");
  source.line("__device__ const float kScaleBook[] = {", book, "};");
  source.defineView("Stored", 0);
  source.defineView("Result", 1);
  source.line(getKernelText("Dequantize"));
  source.dispatch("dequantize", ceilDiv(layout.count / width, kPacksPerThread));
  return source;
}

} // namespace memopt::codegen::dequantize
