#include "kernels/dequantize/Contract.h"
#include "kernels/dequantize/Decoder.h"

namespace memopt::codegen {

static void defineTable(CudaSource &source, std::string_view name,
                        std::span<const float> values) {
  std::string list;
  for (const float value : values)
    list += concat(std::hexfloat, value, ", ");
  source.line("__device__ const float ", name, "[] = {", list, "};");
}

void defineDecoder(CudaSource &source, const QuantizedLayout &layout) {
  source.line("namespace encoded {");
  for (const auto &[name, value] :
       std::initializer_list<std::pair<std::string_view, int64_t>>{
           {"kIsInt8", layout.encoding == Encoding::Int8},
           {"kIsNf4", layout.isNf4()},
           {"kIsNested", layout.encoding == Encoding::Nf4},
           {"kIsMxfp4", layout.encoding == Encoding::Mxfp4},
           {"kIsGrouped", layout.isGrouped()},
           {"kHasZeros", layout.hasZeros()},
           {"kHasOrder", layout.hasOrder()},
           {"kCodeBits", layout.codeBits},
           {"kColumns", layout.columns},
           {"kBlockSize", layout.blockSize},
           {"kGroupRows", std::max<int64_t>(layout.grouping.rows, 1)},
           {"kGroupsPerRow", layout.groupsPerRow},
           {"kPieces", layout.pieces},
           {"kPieceRows", layout.pieceRows()},
           {"kPieceBlocks", ceilDiv(layout.blocks, layout.pieces)},
           {"kGroupsPerPiece", layout.groupsPerPiece},
           {"kScaleGroup", kScaleGroup},
           {"kScales", layout.scales},
           {"kZeros", layout.zeros},
           {"kOrder", layout.order},
           {"kGroupScales", layout.groupScales},
           {"kBook", layout.book},
           {"kMeanScale", layout.meanScale}})
    source.define(name, value);
  source.line("using Position = ",
              layout.count <= UINT32_MAX ? "u32;" : "u64;");
  source.line("using Scale = ", cudaTypeOf(layout.grouping.scaleType), ";");
  source.line("constexpr float kInt8Step = ", std::hexfloat, kInt8Step, ";");
  defineTable(source, "kScaleBook", getScaleBook());
  defineTable(source, "kE2m1Book", kE2m1Book);
  source.line("} // namespace encoded");
  source.line(getKernelText("Decode"));
}

namespace dequantize {

static CudaSource generateAdapted(const Launch &launch,
                                  const DequantizeForm &form) {
  constexpr int64_t kWarps = 4;
  constexpr int64_t kColumnsOfWarp = 64;
  // A thread holds the factors of all these rows.
  const int64_t height = form.rank <= 16 ? 64 : 32;
  const int64_t across = ceilDiv(form.columns, kWarps * kColumnsOfWarp);
  CudaSource source(launch, kWarps * kWarp);
  source.define("kRows", form.rows);
  source.define("kBlocksAcross", across);
  source.defineInts({{"kRank", form.rank},
                     {"kChunks", height / 8},
                     {"kIsBf16", launch.outputs[0]->dtype == DType::BF16}});
  source.line("constexpr float kScale = ", std::hexfloat, form.scale, ";");
  source.defineView("Stored", 0);
  source.defineView("Up", 1);
  source.defineView("Down", 2);
  source.defineView("Result", 3);
  defineDecoder(source, form);
  source.line(getKernelText("DequantizeAdapted"));
  source.dispatch("dequantize",
                  across * ceilDiv(form.rows, height) * source.threads);
  return source;
}

std::optional<CudaSource> generate(const Launch &launch) {
  constexpr int64_t kThreads = 256;
  constexpr int64_t kPacksPerThread = 4;
  const DequantizeForm layout(launch);
  if (layout.rank > 0)
    return generateAdapted(launch, layout);
  const int64_t width =
      packWidthOf(layout.isNf4() ? layout.count : layout.columns);
  CudaSource source(launch, kThreads);
  source.define("kCount", layout.count);
  source.define("kWidth", width);
  source.define("kChunks", kPacksPerThread);
  source.defineView("Stored", 0);
  source.defineView("Result", 1);
  defineDecoder(source, layout);
  source.line(getKernelText("Dequantize"));
  source.dispatch("dequantize", ceilDiv(layout.count / width, kPacksPerThread));
  return source;
}

} // namespace dequantize
} // namespace memopt::codegen
