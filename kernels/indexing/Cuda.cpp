#include "kernels/CudaSource.h"
#include "kernels/indexing/Contract.h"

namespace memopt::codegen::indexing {
namespace {

constexpr int64_t kThreads = 256;

CudaSource startIndexing(const Launch &launch, const IndexingForm &form,
                         int64_t width) {
  CudaSource source(launch, kThreads);
  source.define("kOuter", form.outer);
  source.define("kEntries", form.entries);
  source.define("kIndices", form.indices);
  source.define("kAllIndices",
                form.indices * (form.isBatched ? form.outer : 1));
  source.define("kInner", form.inner);
  source.define("kWidth", width);
  source.defineView("Indices", 1);
  return source;
}

CudaSource generateGather(const Launch &launch) {
  const View &table = *launch.inputs.at(0);
  const IndexingForm form(launch);
  const int64_t width =
      std::min(packWidthOf(form.inner), packWidthOf(offsetDivisorOf(table)));
  CudaSource source = startIndexing(launch, form, width);
  source.define("kHoldsFloats", isFloat(table.dtype));
  source.defineView("Table", 0);
  source.defineView("Rows", 2);
  source.line(getKernelText("Gather"));
  source.dispatch("gather", form.outer * form.indices * form.inner / width);
  source.shortenGrid();
  return source;
}

CudaSource generateScatterAdd(const Launch &launch) {
  const View &rows = *launch.inputs.at(0);
  const IndexingForm form(launch);
  const int64_t tableSize = form.outer * form.entries * form.inner;
  const int64_t width = std::min<int64_t>(packWidthOf(tableSize), 4);
  CudaSource source = startIndexing(launch, form, width);
  const int64_t rowWidth = std::min(
      {width, packWidthOf(form.inner), packWidthOf(offsetDivisorOf(rows))});
  const int64_t added = countElements(rows.shape);
  const bool warms = launch.slots == 0 &&
                     bytesOf(*launch.outputs.at(0)) > kCachedBytes &&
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
  source.shortenGrid();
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
  source.shortenGrid();
  return source;
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  if (launch.kernel == kConcat)
    return generateConcat(launch);
  return (launch.kernel == kGather ? generateGather
                                   : generateScatterAdd)(launch);
}

} // namespace memopt::codegen::indexing
