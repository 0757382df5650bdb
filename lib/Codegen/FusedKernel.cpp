// Writes a fused body as a CUDA kernel.
//
// A run of threads works on one row, and a block holds one or more runs. Each
// thread holds `kChunks` packs of neighbouring elements. A row that fits in
// registers is loaded once; a longer one is read again for each reduction.
// Threads past an edge load from the first row or column and store nothing, so
// that all of them reach every barrier.

#include "CudaSource.h"

#include "memopt/Support/Registers.h"

#include <algorithm>
#include <bit>
#include <map>

namespace memopt::codegen {
namespace {

using Level = FusedForm::Level;
using Op = format::ScalarOpT;

/// Whether a kernel adds up columns that are too few to fill a GPU.
bool sumsFewColumns(const FusedForm &form) {
  return form.sumsColumns && !form.reducesRows && form.parts == 1 &&
         form.rows >= 32 && form.columns < 32768;
}

/// A thread's pack is 16 bytes of the type that most of the tensors have.
int64_t choosePackWidth(const Launch &launch, const FusedForm &form) {
  int64_t wideMajority = 0;
  for (const View *view : viewsOf(launch))
    if (view->buffer != kSequence && !view->shape.empty() &&
        !std::ranges::count(view->strides, 0))
      wideMajority += sizeOf(view->dtype) >= 4 ? 1 : -1;
  const bool reduces = form.reducesRows || form.sumsColumns;
  const bool isHalved = reduces ? sumsFewColumns(form) : wideMajority >= 0;
  return std::min<int64_t>(packWidthOf(form.columns), isHalved ? 4 : 8);
}

struct Tiling {
  Tiling(const Launch &launch, const FusedForm &form)
      : width(choosePackWidth(launch, form)) {
    const int64_t packs = form.columns / width;
    int64_t most = 128;
    if (form.reducesRows)
      most = form.columns > 4096 ? 512 : 256;
    else if (sumsFewColumns(form))
      most = 4; // Narrow tiles make enough blocks out of few columns.

    const int64_t passes = ceilDiv(packs, most);
    const int64_t wanted = ceilDiv(packs, passes);
    threads = wanted > 32
                  ? ceilDiv(wanted, 32) * 32
                  : static_cast<int64_t>(std::bit_ceil<uint64_t>(wanted));
    runs = std::max<int64_t>((form.sumsColumns ? 256 : 128) / threads, 1);
    streams = form.reducesRows && form.columns > kMostColumnsInRegisters;
    chunks = form.reducesRows && !streams ? passes : 1;
    tiles = form.reducesRows ? 1 : ceilDiv(packs, threads);
    height = form.sumsColumns ? form.rowsPerPart : runs;
    bands = form.sumsColumns ? form.parts : ceilDiv(form.rows, runs);
  }

  int64_t width;
  int64_t threads = 0;
  int64_t runs = 0;
  int64_t chunks = 0;
  bool streams = false;
  /// The grid is `bands` of `height` rows, by `tiles` across the columns.
  int64_t tiles = 0;
  int64_t bands = 0;
  int64_t height = 0;
};

/// `$a`, `$b` and `$c` stand for the operands.
const std::map<std::string, std::string_view> &scalarExpressions() {
  static const std::map<std::string, std::string_view> expressions = {
      {"addf", "$a + $b"},
      {"subf", "$a - $b"},
      {"mulf", "$a * $b"},
      {"divf", "$a / $b"},
      {"remf", "fmodf($a, $b)"},
      {"powf", "powf($a, $b)"},
      {"maximumf", "Max()($a, $b)"},
      {"minimumf", "Min()($a, $b)"},
      {"negf", "-$a"},
      {"absf", "fabsf($a)"},
      {"exp", "expf($a)"},
      {"log", "logf($a)"},
      {"sqrt", "sqrtf($a)"},
      {"rsqrt", "rsqrtf($a)"},
      {"tanh", "tanhf($a)"},
      {"erf", "erff($a)"},
      {"sin", "sinf($a)"},
      {"cos", "cosf($a)"},
      {"floor", "floorf($a)"},
      {"ceil", "ceilf($a)"},
      {"tan", "tanf($a)"},
      {"asin", "asinf($a)"},
      {"acos", "acosf($a)"},
      {"atan", "atanf($a)"},
      {"sinh", "sinhf($a)"},
      {"cosh", "coshf($a)"},
      {"asinh", "asinhf($a)"},
      {"acosh", "acoshf($a)"},
      {"atanh", "atanhf($a)"},
      {"expm1", "expm1f($a)"},
      {"log1p", "log1pf($a)"},
      {"roundeven", "rintf($a)"},
      {"addi", "u64($a) + $b"},
      {"subi", "u64($a) - $b"},
      {"muli", "u64($a) * $b"},
      {"divsi", "$b == 0 ? 0 : $a / $b"},
      {"remsi", "$b == 0 ? 0 : $a % $b"},
      {"maxsi", "Max()($a, $b)"},
      {"minsi", "Min()($a, $b)"},
      {"divui", "$b == 0 ? 0 : u64($a) / u64($b)"},
      {"remui", "$b == 0 ? 0 : u64($a) % u64($b)"},
      {"maxui", "Max()(u64($a), u64($b))"},
      {"minui", "Min()(u64($a), u64($b))"},
      {"shli", "u64($b) > 63 ? 0 : u64($a) << $b"},
      {"shrui", "u64($b) > 63 ? 0 : u64($a) >> $b"},
      {"shrsi", "$a >> Min()(u64($b), u64(63))"},
      {"absi", "llabs($a)"},
      {"andi", "$a & $b"},
      {"ori", "$a | $b"},
      {"xori", "$a ^ $b"},
      {"cmpf.oeq", "$a == $b"},
      {"cmpf.une", "$a != $b"},
      {"cmpf.olt", "$a < $b"},
      {"cmpf.ole", "$a <= $b"},
      {"cmpi.eq", "$a == $b"},
      {"cmpi.ne", "$a != $b"},
      {"cmpi.slt", "$a < $b"},
      {"cmpi.sle", "$a <= $b"},
      {"cmpi.ult", "u64($a) < u64($b)"},
      {"cmpi.ule", "u64($a) <= u64($b)"},
      {"extui", "$a"},
      {"sitofp", "$a"},
      {"uitofp", "u64($a)"},
      {"fptosi", "$a != $a ? 0 : i64($a)"},
      {"select", "$a ? $b : $c"},
      {"random", "draw($a, $b)"}};
  return expressions;
}

class FusedWriter {
public:
  explicit FusedWriter(const Launch &launch)
      : launch(launch), form(launch), ops(launch.body->ops),
        tiling(launch, form), source(launch, tiling.threads * tiling.runs),
        written(ops.size()), isUniform(ops.size()) {
    requireForm(launch, !(tiling.streams && form.sumsColumns));
  }

  CudaSource write() {
    writeHeader();
    if (sumsFewColumns(form) && launch.inputs.size() <= 4)
      source.line("#pragma unroll 4");
    source.line(
        "  for (Index first = band * kHeight; first < end; first += kRuns) {");
    source.line("    const bool hasRow = first + run < end;");
    source.line("    const Index row = hasRow ? first + run : first;");
    // Loads come first, since a result may overwrite an operand.
    for (size_t index = 0; index < ops.size(); ++index)
      if (ops[index]->name == "load" && (isPerRow(index) || !tiling.streams))
        writeOp(index);
    for (size_t index = 0; index < ops.size(); ++index)
      if (isPerRow(index))
        writeOp(index);
    writeStores();
    source.line("  }");
    writeColumnSums();
    source.line("}");
    source.dispatch("fused", tiling.bands * tiling.tiles * source.threads);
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

  void writeHeader() {
    source.defineIndex(std::max(form.rows * form.columns, reachOf(launch)));
    for (const auto &[name, value] :
         {std::pair("kRows", form.rows), std::pair("kColumns", form.columns),
          std::pair("kHeight", tiling.height),
          std::pair("kTiles", tiling.tiles), std::pair("kRuns", tiling.runs),
          std::pair("kRunThreads", tiling.threads),
          std::pair("kChunks", tiling.chunks),
          std::pair("kWidth", tiling.width)})
      source.line("constexpr Index ", name, " = ", value, ";");
    source.line("INLINE void fused(const Arguments &arguments) {");
    source.line("  const Index run = threadIdx.x / kRunThreads;");
    source.line("  const Index thread = threadIdx.x % kRunThreads;");
    source.line("  const Index band = blockIdx.x / kTiles;");
    source.line("  const Index end = min((band + 1) * kHeight, kRows);");
    source.line(
        "  const Index start = blockIdx.x % kTiles * kRunThreads * kWidth;");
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
    source.line("    hasColumn[k] = at < kColumns;");
    source.line("    column[k] = hasColumn[k] ? at : 0;\n  }");
  }

  /// Runs `visit` where it covers the whole row. A row that streams forgets its
  /// elements afterwards.
  template <typename Visitor>
  void overRow(const Visitor &visit) {
    if (!tiling.streams)
      return visit();
    const std::vector<bool> before = written;
    source.line("#pragma unroll 2");
    source.line("    for (Index at0 = 0; at0 < kColumns; at0 += kRunThreads * "
                "kWidth) {");
    writeColumns("at0");
    visit();
    source.line("    }");
    written = before;
  }

  void writeOp(size_t index) {
    if (written[index])
      return;
    const Op &op = *ops[index];
    if (isRowReduction(op)) {
      writeRowReduction(index);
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
      source.line("    EACH_CHUNK loadPack(v", index, "[k], ",
                  pointerTo(op.integer), " + (", first, "));");
      // A block that sums columns goes on to further rows.
      const std::string next =
          offsetExpression(view, "(row + kRuns)", "column[k]", form.columns);
      if (tiling.height > tiling.runs && next != first)
        source.line("    EACH_CHUNK if (row + kRuns < end) prefetch(",
                    pointerTo(op.integer), " + (", next, "));");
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

  std::string expressionOf(const Op &op) const {
    if (op.name == "constant")
      return op.type == DType::F32
                 ? floatLiteral(op.real)
                 : concat("i64(", static_cast<uint64_t>(op.integer), "ULL)");
    if (op.name == "round")
      return concat("roundTo<", cudaTypeOf(static_cast<DType>(op.integer)),
                    ">(", elementOf(op.operands.at(0)), ")");
    const auto found = scalarExpressions().find(op.name);
    if (found == scalarExpressions().end())
      fail("the scalar op '", op.name, "' has no CUDA form");
    std::string text(found->second);
    for (size_t at = text.find('$'); at != std::string::npos;
         at = text.find('$'))
      text.replace(at, 2, elementOf(op.operands.at(text[at + 1] - 'a')));
    return text;
  }

  /// Whether one call of the generator serves a whole pack.
  bool drawsPacks(const Op &op) const {
    if (op.name != "random" || !isUniform[op.operands[0]] ||
        isPerRow(op.operands[1]))
      return false;
    const Op &index = *ops[op.operands[1]];
    return index.name == "load" &&
           launch.inputs[index.integer]->buffer == kSequence &&
           hasAlignedPacks(*launch.inputs[index.integer], tiling.width);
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
                  expressionOf(op), ";");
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
    else
      source.line("    EACH ", elementOf(index), " = ", expressionOf(op), ";");
  }

  void writeRowReduction(size_t index) {
    const Op &op = *ops[index];
    const bool onFloats = op.type == DType::F32;
    std::string_view combine = "Sum()";
    std::string_view neutral = "0";
    if (op.name == "row_max") {
      combine = "Max()";
      neutral = onFloats ? "-infinity()" : "i64(1ULL << 63)";
    } else if (op.name == "row_min") {
      combine = "Min()";
      neutral = onFloats ? "infinity()" : "i64(~0ULL >> 1)";
    }
    source.line("    ", typeOf(op), " v", index, " = ", neutral, ";");
    overRow([&] {
      writeOp(op.operands.at(0));
      source.line("    EACH if (hasColumn[k]) v", index, " = ", combine, "(v",
                  index, ", ", elementOf(op.operands[0]), ");");
    });
    source.line("    v", index, " = reduceThreads<kRunThreads, kRuns>(v", index,
                ", ", combine, ");");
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
        if (isElementwise(output))
          source.line("    EACH_CHUNK if (hasRow && hasColumn[k]) {\n      ",
                      typeOf(*ops[results[output]]), " pack[kWidth];\n",
                      "      EACH_IN_PACK pack[j] = ",
                      elementOf(results[output]), ";\n", "      storePack(",
                      pointerTo(launch.inputs.size() + output),
                      " + (row * kColumns + column[k]), pack);\n    }");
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
  /// By op: whether it is in scope, and whether a pack's elements are all
  /// equal.
  std::vector<bool> written;
  std::vector<bool> isUniform;
};

} // namespace

CudaSource generateFused(const Launch &launch) {
  return FusedWriter(launch).write();
}

} // namespace memopt::codegen
