// Specializes the hand-written kernels of kernels/ for a launch.

#include "kernels/CudaSource.h"

#include "format/Quantization.h"
#include "kernels/convolution/Contract.h"

#include <map>

namespace memopt::codegen {
namespace {

constexpr int64_t kThreads = 256;

CudaSource startIndexing(const Launch &launch, const IndexingForm &form,
                         int64_t width) {
  CudaSource source(launch, kThreads);
  source.define("kOuter", form.outer);
  source.define("kEntries", form.entries);
  source.define("kIndices", form.indices);
  source.define("kInner", form.inner);
  source.define("kWidth", width);
  source.defineView("Indices", 1);
  return source;
}

CudaSource generateGather(const Launch &launch) {
  const View &table = *launch.inputs.at(0);
  const IndexingForm form(launch, table, *launch.outputs.at(0));
  const int64_t width =
      std::min(packWidthOf(form.inner), packWidthOf(offsetDivisorOf(table)));
  CudaSource source = startIndexing(launch, form, width);
  source.define("kHoldsFloats", isFloat(table.dtype));
  source.defineView("Table", 0);
  source.defineView("Rows", 2);
  source.line(getKernelText("Gather"));
  source.dispatch("gather", form.outer * form.indices * form.inner / width);
  return source;
}

CudaSource generateScatterAdd(const Launch &launch) {
  const View &rows = *launch.inputs.at(0);
  const IndexingForm form(launch, *launch.outputs.at(0), rows);
  const int64_t tableSize = form.outer * form.entries * form.inner;
  const int64_t width = std::min<int64_t>(packWidthOf(tableSize), 4);
  CudaSource source = startIndexing(launch, form, width);
  const int64_t rowWidth = std::min(
      {width, packWidthOf(form.inner), packWidthOf(offsetDivisorOf(rows))});
  const int64_t added = countElements(rows.shape);
  const bool warms = bytesOf(*launch.outputs.at(0)) > kCachedBytes &&
                     added * sizeOf(DType::F32) <= kCachedBytes;
  const int64_t warmed = warms ? added : 0;
  source.define("kRowWidth", rowWidth);
  source.define("kWarmed", warmed);
  source.define("kPaddingIndex", integerAttribute(launch, "padding_index"));
  source.defineView("Rows", 0);
  source.defineView("Table", 2);
  source.line(getKernelText("ScatterAdd"));
  source.dispatch("clear", tableSize / width + warmed / rowWidth);
  source.dispatch("add", added / rowWidth);
  return source;
}

CudaSource generateConcat(const Launch &launch) {
  const std::span shape(launch.outputs.at(0)->shape);
  const int64_t count = countElements(shape);
  const int64_t outer =
      countElements(shape.first(integerAttribute(launch, "axis")));
  int64_t width = packWidthOf(0);
  for (const auto &input : launch.inputs)
    width = std::min(width, packWidthOf(countElements(input->shape) / outer));
  CudaSource source(launch, kThreads);
  source.defineIndex(reachOf(launch));
  source.define("kCount", count);
  source.define("kSpan", count / outer);
  source.define("kWidth", width);
  source.defineView("Result", std::ssize(launch.inputs));
  source.line(
      "template <typename Wide>\nINLINE void loadPart(Wide (&to)[kWidth], "
      "const Arguments &arguments, Index row, Index column) {");
  for (size_t index = 0; index < launch.inputs.size(); ++index) {
    const View &input = *launch.inputs[index];
    const int64_t span = countElements(input.shape) / outer;
    const std::string start = concat(
        "View<", index, ", ", cudaTypeOf(input.dtype), ">::at(arguments)");
    source.line("  if (column < ", span, ") {");
    if (hasAlignedPacks(input, width))
      source.line("    loadPack(to, ", start, " + (",
                  offsetExpression(input, "row", "column", span), "));");
    else
      source.line("    EACH_IN_PACK to[j] = widen(", start, "[",
                  offsetExpression(input, "row", "column + j", span), "]);");
    source.line("    return;\n  }\n  column -= ", span, ";");
  }
  source.line("}\n", getKernelText("Concat"));
  source.dispatch("concat", count / width);
  return source;
}

CudaSource generateCumulativeSum(const Launch &launch) {
  const std::vector<int64_t> &shape = launch.outputs.at(0)->shape;
  const int64_t rows = countElements(shape) / shape.back();
  CudaSource source(launch, kThreads);
  source.define("kRows", rows);
  source.define("kColumns", shape.back());
  source.define("kReverse", integerAttribute(launch, "reverse"));
  source.defineView("Input", 0);
  source.defineView("Result", 1);
  source.line(getKernelText("CumulativeSum"));
  source.dispatch("cumsum", rows * kWarp);
  return source;
}

CudaSource generateSquaredNorm(const Launch &launch) {
  constexpr int64_t kChunkSize = 16 * kThreads;
  requireForm(launch, launch.workspace != nullptr);
  const int64_t blocks = bytesOf(*launch.workspace) / sizeOf(DType::F32);
  const int64_t tensors = std::ssize(launch.inputs);
  std::string types;
  std::string counts;
  std::string packed;
  std::string firstChunks = "0";
  int64_t chunks = 0;
  for (const auto &input : launch.inputs) {
    const int64_t count = countElements(input->shape);
    types += concat(static_cast<int>(input->dtype), ", ");
    counts += concat(count, ", ");
    chunks += ceilDiv(count, kChunkSize);
    firstChunks += concat(", ", chunks);
    packed +=
        concat(offsetDivisorOf(*input) % 8 == 0 ? count / 8 * 8 : 0, ", ");
  }
  CudaSource source(launch, kThreads);
  source.define("kBlocks", blocks);
  source.define("kTensors", tensors);
  source.define("kChunkSize", kChunkSize);
  source.define("kBf16", static_cast<int>(DType::BF16));
  source.define("kF16", static_cast<int>(DType::F16));
  source.line("__constant__ int kTypes[] = {", types, "};");
  source.line("__constant__ u64 kCounts[] = {", counts, "};");
  source.line("__constant__ u64 kPacked[] = {", packed, "};");
  source.line("__constant__ u64 kFirstChunks[] = {", firstChunks, "};");
  source.defineView("Result", tensors);
  source.line("using Partials = View<", tensors + 1, ", float>;");
  source.line(getKernelText("SquaredNorm"));
  source.dispatch("partial", blocks * kThreads);
  source.dispatch("total", kThreads);
  return source;
}

CudaSource generateDequantize(const Launch &launch) {
  constexpr int64_t kPacksPerThread = 4;
  const QuantizedLayout layout(launch);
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

CudaSource generatePool(const Launch &launch) {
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

} // namespace

std::optional<CudaSource> generateCuda(const Launch &launch) {
  static const std::map<std::string, CudaSource (*)(const Launch &)>
      generators = {
          {"attention", generateAttention},
          {"attention_grad", generateAttention},
          {"concat", generateConcat},
          {"cumsum", generateCumulativeSum},
          {"dequantize", generateDequantize},
          {"fused", generateFused},
          {"gather", generateGather},
          {"pool", generatePool},
          {"pool_grad", generatePool},
          {"scatter_add", generateScatterAdd},
          {"squared_norm", generateSquaredNorm},
      };
  const auto found = generators.find(launch.kernel);
  if (found == generators.end() || integerAttribute(launch, "cudnn") != 0)
    return std::nullopt;
  return found->second(launch);
}

} // namespace memopt::codegen
