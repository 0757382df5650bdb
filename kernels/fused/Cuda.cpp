// Writes a fused body as a CUDA kernel.
//
// Threads past an edge load from the first row or column and store nothing, so
// that all of them reach every barrier.

#include "kernels/CudaSource.h"
#include "kernels/fused/CudaRowPasses.h"
#include "kernels/fused/CudaScalarOps.h"
#include "kernels/fused/CudaTiling.h"

#include <algorithm>
#include <map>
#include <utility>

namespace memopt::codegen {
namespace {

using Level = FusedForm::Level;
using Op = format::ScalarOpT;

class FusedWriter {
public:
  explicit FusedWriter(const Launch &launch)
      : launch(launch), form(launch), ops(launch.body->ops),
        tiling(launch, form), source(launch, tiling.threads * tiling.runs),
        isQuick(allowsQuickMath(launch, form)), written(ops.size()),
        isUniform(ops.size()) {
    require(!(tiling.streams && form.sumsColumns),
            "a fused kernel cannot both reduce long rows and sum columns");
  }

  CudaSource write() {
    writeHeader();
    if (tiling.unrollsRows)
      source.line("#pragma unroll 4");
    source.line(
        "  for (Index first = band * kRuns; first < rows; first += kLeap) {");
    source.line("    const bool hasRow = first + run < rows;");
    source.line("    const Index row = ", tiling.goesBack ? "rows - 1 - " : "",
                "(hasRow ? first + run : first);");
    // Loads come first, since a result may overwrite an operand.
    for (size_t index = 0; index < ops.size(); ++index)
      if (ops[index]->name == "load" && (isPerRow(index) || !tiling.streams))
        writeOp(index);
    if (tiling.streams)
      writePasses();
    for (size_t index = 0; index < ops.size(); ++index)
      if (isPerRow(index))
        writeOp(index);
    writeStores();
    source.line("  }");
    writeColumnSums();
    source.line("}");
    source.dispatch("fused", tiling.bands * tiling.tiles * source.threads);
    if (!form.sumsColumns)
      source.shortenGrid(form.rows > 1 ? tiling.tiles : 1);
    return source;
  }

private:
  bool isPerRow(size_t index) const { return form.levels[index] == Level::Row; }

  static std::string_view typeOf(const Op &op) {
    return op.type == DType::F32    ? "float"
           : op.type == DType::Bool ? "bool"
                                    : "i64";
  }

  std::string elementOf(size_t index) const {
    return concat("v", index, isPerRow(index) ? "" : "[k][j]");
  }

  std::string pointerTo(size_t position) const {
    return concat("View<", position, ", ",
                  cudaTypeOf(source.views[position]->dtype),
                  ">::at(arguments)");
  }

  std::string packOfOutput(size_t output) const {
    return concat(pointerTo(launch.inputs.size() + output),
                  " + (row * kColumns + column[k])");
  }

  void writeHeader() {
    source.defineIndex(std::max(form.rows * form.columns, reachOf(launch)));
    for (const auto &[name, value] :
         {std::pair("kRows", form.rows), std::pair("kColumns", form.columns),
          std::pair("kLeap", tiling.bands * tiling.runs),
          std::pair("kTiles", tiling.tiles), std::pair("kRuns", tiling.runs),
          std::pair("kRunThreads", tiling.threads),
          std::pair("kChunks", tiling.chunks),
          std::pair("kWidth", tiling.width)})
      source.line("constexpr Index ", name, " = ", value, ";");
    source.line("constexpr Index kSpan = kChunks * kRunThreads * kWidth;");
    if (std::ranges::any_of(
            ops, [](const auto &op) { return op->name.starts_with("fp8"); }))
      source.line(getKernelText("Fp8"));
    source.line("INLINE void fused(const Arguments &arguments) {");
    source.line("  const Index rows = ",
                form.rows > 1 ? "shorten(arguments, kRows);" : "1;");
    source.line("  const Index columns = ",
                form.rows > 1 ? "kColumns;" : "shorten(arguments, kColumns);");
    source.line("  const Index run = threadIdx.x / kRunThreads;");
    source.line("  const Index thread = threadIdx.x % kRunThreads;");
    source.line("  const Index band = blockIdx.x / kTiles;");
    source.line("  const Index start = blockIdx.x % kTiles * kSpan;");
    if (!tiling.streams)
      writeColumns("start");
    for (size_t index = 0; index < ops.size(); ++index)
      if (form.levels[index] == Level::Column)
        source.line("  float v", index, "[kChunks][kWidth] = {};");
  }

  void writeColumns(std::string_view start) {
    source.line("  Index column[kChunks];\n  bool hasColumn[kChunks];");
    source.line("  EACH_CHUNK {");
    source.line("    const Index at = ", start,
                " + (k * kRunThreads + thread) * kWidth;");
    const bool isShortened = launch.slots > 0 && form.rows == 1;
    source.line(
        "    hasColumn[k] = ", isShortened ? "" : "kColumns % kSpan == 0 || ",
        "at < columns;");
    source.line("    column[k] = hasColumn[k] ? at : 0;\n  }");
  }

  /// Runs `visit` where it covers the whole row. A row that streams forgets its
  /// elements afterwards.
  template <typename Visitor>
  void overRow(const Visitor &visit) {
    if (!tiling.streams)
      return visit();
    const std::vector<bool> before = written;
    const int64_t steps =
        ceilDiv(form.columns, tiling.chunks * tiling.threads * tiling.width);
    source.line("#pragma unroll 1");
    source.line("    for (Index step = 0; step < ", steps, "; ++step) {");
    // Each pass starts where the last ended, on what is still in the cache.
    writeColumns(passesWritten++ % 2 == 0
                     ? concat("(", steps - 1, " - step) * kSpan")
                     : "step * kSpan");
    visit();
    source.line("    }");
    written = before;
  }

  void writeOp(size_t index) {
    if (written[index])
      return;
    const Op &op = *ops[index];
    if (const auto output = stored.find(index); output != stored.end()) {
      source.line("    ", typeOf(op), " v", index, "[kChunks][kWidth];");
      source.line("    EACH_CHUNK loadPack(v", index, "[k], ",
                  packOfOutput(output->second), ");");
    } else if (isRowReduction(op)) {
      startReduction(index);
      accumulate(index);
      finishReduction(index);
    } else {
      for (const int32_t operand : op.operands)
        writeOp(operand);
      if (op.name == "load")
        writeLoad(index);
      else
        writeArithmetic(index);
    }
    written[index] = true;
    isUniform[index] = isUniform[index] || isPerRow(index);
  }

  /// Whether a pack's elements are one stride apart.
  bool keepsPacks(const View &view) const {
    return view.shape.empty() || view.shape.back() % tiling.width == 0;
  }

  /// Of what a thread loads next: another row if it sums columns, and the next
  /// step of a row that streams for the first time. Both go backwards.
  void writePrefetch(size_t input, const std::string &current) {
    if (!tiling.prefetches || passesWritten > 1)
      return;
    const std::string next = offsetExpression(
        *launch.inputs[input], tiling.streams ? "row" : "(row - kLeap)",
        tiling.streams ? "column[k] - kSpan" : "column[k]", form.columns);
    if (next != current)
      source.line("    EACH_CHUNK if (",
                  tiling.streams ? "column[k] >= kSpan" : "row >= kLeap",
                  ") prefetch(", pointerTo(input), " + (", next, "));");
  }

  void writeLoad(size_t index) {
    const Op &op = *ops[index];
    const View &view = *launch.inputs[op.integer];
    const auto read = [&](const std::string &offset) {
      return view.buffer == kSequence
                 ? concat(
                       "i64(", offset, ") + ", view.offset,
                       view.step == 0 && view.rank_step == 0
                           ? ""
                           : concat(" + i64(arguments.at[", op.integer, "])"))
                 : concat("widen(", pointerTo(op.integer), "[", offset, "])");
    };
    if (isPerRow(index)) {
      source.line("    const ", typeOf(op), " v", index, " = ",
                  read(offsetExpression(view, "row", "0", 1)), ";");
      return;
    }
    source.line("    ", typeOf(op), " v", index, "[kChunks][kWidth];");
    const std::string first =
        offsetExpression(view, "row", "column[k]", form.columns);
    if (hasAlignedPacks(view, tiling.width) && view.buffer != kSequence) {
      const bool isOnce = tiling.readsOnce && isReadWhole(view, form);
      source.line("    EACH_CHUNK ", isOnce ? "loadOnce" : "loadPack", "(v",
                  index, "[k], ", pointerTo(op.integer), " + (", first, "));");
      writePrefetch(op.integer, first);
      return;
    }
    const int64_t stride = view.shape.empty() ? 0 : view.strides.back();
    isUniform[index] = keepsPacks(view) && stride == 0;
    source.line("    EACH ", elementOf(index), " = ",
                read(keepsPacks(view)
                         ? concat(first, " + Index(j) * ", stride, "u")
                         : offsetExpression(view, "row", "column[k] + j",
                                            form.columns)),
                ";");
  }

  std::string expressionOf(size_t index) const {
    const Op &op = *ops[index];
    if (op.name == "constant")
      return op.type == DType::F32
                 ? floatLiteral(op.real)
                 : concat("i64(", static_cast<uint64_t>(op.integer), "ULL)");
    if (op.name == "round")
      return concat("roundTo<", cudaTypeOf(static_cast<DType>(op.integer)),
                    ">(", elementOf(op.operands.at(0)), ")");
    std::string text(findExpression(op.name, isQuick && !isPerRow(index)));
    for (size_t at = text.find('$'); at != std::string::npos;
         at = text.find('$'))
      text.replace(at, 2, elementOf(op.operands.at(text[at + 1] - 'a')));
    return text;
  }

  /// Whether a pack repeats one multiple of its width.
  bool isWholePacks(size_t index) const {
    const Op &op = *ops[index];
    return op.name == "muli" && isUniform[index] &&
           ops[op.operands[1]]->name == "constant" &&
           ops[op.operands[1]]->integer % tiling.width == 0;
  }

  /// Whether a pack holds consecutive integers, from a multiple of its width.
  bool countsUp(size_t index) const {
    const Op &op = *ops[index];
    if (op.name == "addi")
      return countsUp(op.operands[0]) && isWholePacks(op.operands[1]);
    return op.name == "load" && !isPerRow(index) &&
           launch.inputs[op.integer]->buffer == kSequence &&
           hasAlignedPacks(*launch.inputs[op.integer], tiling.width);
  }

  /// Whether one call of the generator serves a whole pack.
  bool drawsPacks(const Op &op) const {
    return op.name == "random" && isUniform[op.operands[0]] &&
           countsUp(op.operands[1]);
  }

  /// Writes a test of positions against one value, such as a row's label, with
  /// one 64-bit operation for a whole pack. Returns whether `index` is that.
  bool writeMatch(size_t index) {
    const Op &op = *ops[index];
    if (op.name != "cmpi.eq")
      return false;
    int32_t position = op.operands[0], wanted = op.operands[1];
    if (!countsUp(position))
      std::swap(position, wanted);
    if (!countsUp(position) || !isUniform[wanted])
      return false;
    source.line("    EACH_CHUNK { const int j = 0; matchPack(v", index, "[k], ",
                elementOf(position), ", ", elementOf(wanted), "); }");
    return true;
  }

  void writeArithmetic(size_t index) {
    const Op &op = *ops[index];
    if (form.levels[index] == Level::Column) {
      source.line("    EACH if (hasRow) ", elementOf(index),
                  " += ", elementOf(op.operands.at(0)), ";");
      return;
    }
    if (isPerRow(index)) {
      source.line("    const ", typeOf(op), " v", index, " = ",
                  expressionOf(index), ";");
      return;
    }
    source.line("    ", typeOf(op), " v", index, "[kChunks][kWidth];");
    isUniform[index] =
        std::ranges::all_of(op.operands, [&](int32_t operand) -> bool {
          return isUniform[operand];
        });
    if (drawsPacks(op))
      source.line("    EACH_CHUNK { const int j = 0; drawPack(v", index,
                  "[k], ", elementOf(op.operands[0]), ", ",
                  elementOf(op.operands[1]), "); }");
    else if (!writeMatch(index))
      source.line("    EACH ", elementOf(index), " = ", expressionOf(index),
                  ";");
  }

  static std::string_view combinerOf(const Op &op) {
    return op.name == "row_max"   ? "Max()"
           : op.name == "row_min" ? "Min()"
                                  : "Sum()";
  }

  void startReduction(size_t index) {
    const Op &op = *ops[index];
    const bool onFloats = op.type == DType::F32;
    std::string_view neutral = "0";
    if (op.name == "row_max")
      neutral = onFloats ? "-infinity()" : "i64(1ULL << 63)";
    else if (op.name == "row_min")
      neutral = onFloats ? "infinity()" : "i64(~0ULL >> 1)";
    source.line("    ", typeOf(op), " v", index, " = ", neutral, ";");
  }

  void accumulate(size_t index) {
    const Op &op = *ops[index];
    writeOp(op.operands.at(0));
    source.line("    EACH if (hasColumn[k]) v", index, " = ", combinerOf(op),
                "(v", index, ", ", elementOf(op.operands[0]), ");");
  }

  void finishReduction(size_t index) {
    source.line("    v", index, " = reduceThreads<kRunThreads, kRuns>(v", index,
                ", ", combinerOf(*ops[index]), ");");
    written[index] = isUniform[index] = true;
  }

  /// A thread's sum is of exp(x - its own maximum so far), which is `level`.
  void accumulateBelow(size_t peak, size_t index) {
    source.line("    v", index, " *= raiseLevel(level", index, ", v", peak,
                ");");
    source.line("    EACH if (hasColumn[k]) v", index,
                " += ", isQuick ? "quickExp(" : "expf(",
                elementOf(ops[peak]->operands[0]), " - level", index, ");");
  }

  void writeKept(const RowPasses &passes) {
    const std::vector<int32_t> &results = launch.body->results;
    // Loads come first, since a result may overwrite an operand.
    for (const int32_t result : results)
      if (passes.keeps(result))
        writeOp(result);
    for (size_t output = 0; output < results.size(); ++output)
      if (passes.keeps(results[output])) {
        writeStore(output);
        stored.emplace(results[output], output);
      }
  }

  void writePass(const RowPasses &passes, int pass) {
    const std::vector<size_t> reductions = passes.reductionsOf(pass);
    for (const size_t index : reductions) {
      startReduction(index);
      if (passes.findPeakOf(index))
        source.line("    float level", index, " = kLowestFloat;");
    }
    overRow([&] {
      for (const size_t index : reductions) {
        if (const std::optional<size_t> peak = passes.findPeakOf(index))
          accumulateBelow(*peak, index);
        else
          accumulate(index);
      }
      if (pass == 0)
        writeKept(passes);
    });
    for (const size_t index : reductions) {
      if (const std::optional<size_t> peak = passes.findPeakOf(index))
        source.line("    v", index, " *= expf(level", index, " - v", *peak,
                    ");");
      finishReduction(index);
    }
  }

  void writePasses() {
    const RowPasses passes(launch, form);
    for (int pass = 0; pass < passes.count(); ++pass) {
      for (size_t index = 0; index < ops.size(); ++index)
        if (isPerRow(index) && passes.neededBy(index) <= pass)
          writeOp(index);
      writePass(passes, pass);
    }
  }

  void writeStore(size_t output) {
    const int32_t result = launch.body->results[output];
    source.line("    EACH_CHUNK if (hasRow && hasColumn[k]) {\n      ",
                typeOf(*ops[result]), " pack[kWidth];\n",
                "      EACH_IN_PACK pack[j] = ", elementOf(result), ";\n",
                "      storePack(", packOfOutput(output), ", pack);\n    }");
  }

  void writeStores() {
    const std::vector<int32_t> &results = launch.body->results;
    const auto isElementwise = [&](size_t output) {
      return form.levels[results[output]] != Level::Column &&
             form.isPerElement(*launch.outputs[output]);
    };
    overRow([&] {
      for (const int32_t result : results)
        writeOp(result);
      for (size_t output = 0; output < results.size(); ++output)
        if (isElementwise(output) && !stored.contains(results[output]))
          writeStore(output);
    });
    for (size_t output = 0; output < results.size(); ++output)
      if (isPerRow(results[output]) && !isElementwise(output))
        source.line("    if (hasRow && start + thread == 0) narrow(",
                    pointerTo(launch.inputs.size() + output), "[row], v",
                    results[output], ");");
  }

  void writeColumnSums() {
    const std::vector<int32_t> &results = launch.body->results;
    for (size_t output = 0; output < results.size(); ++output)
      if (form.levels[results[output]] == Level::Column)
        source.line("  EACH_CHUNK {\n",
                    "    const i64 at = start + k * kRunThreads * kWidth;\n",
                    "    storeColumnSums<kRunThreads, kRuns>(",
                    pointerTo(launch.inputs.size() + output),
                    " + band * kColumns + at, i64(kColumns) - at, v",
                    results[output], "[k]);\n  }");
  }

  const Launch &launch;
  FusedForm form;
  const std::vector<std::unique_ptr<Op>> &ops;
  Tiling tiling;
  CudaSource source;
  bool isQuick;
  int passesWritten = 0;
  /// By op: whether it is in scope, and whether a pack's elements are all
  /// equal.
  std::vector<bool> written;
  std::vector<bool> isUniform;
  /// The outputs that the first pass has written, by their ops.
  std::map<size_t, size_t> stored;
};

} // namespace

namespace fused {
std::optional<CudaSource> generate(const Launch &launch) {
  return FusedWriter(launch).write();
}
} // namespace fused

} // namespace memopt::codegen
