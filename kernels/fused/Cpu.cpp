// Interprets a fused body on a run of one row at a time, so that the cost of
// decoding an op is shared by many elements.

#include "cpu/Kernel.h"
#include "kernels/fused/Contract.h"
#include "kernels/fused/CpuScalarOps.h"

#include <algorithm>

namespace memopt::cpu::fused {
namespace {

using Level = FusedForm::Level;

constexpr int64_t kRunLength = 1024;
constexpr int64_t kElementsPerTask = int64_t{32} * 1024;

DType registerType(const format::ScalarOpT &op) {
  return op.type == DType::F32 ? DType::F32 : DType::I64;
}

class Interpreter {
public:
  explicit Interpreter(const Call &call)
      : call(call), form(call.launch), body(*call.launch.body),
        rows(form.rows > 1 ? call.shorten(form.rows) : 1),
        columns(form.rows > 1 ? form.columns : call.shorten(form.columns)),
        width(form.reducesRows ? form.columns
                               : std::min(form.columns, kRunLength)),
        isSpread(body.ops.size()) {
    for (size_t index = 0; index < body.ops.size(); ++index) {
      const format::ScalarOpT &op = *body.ops[index];
      const bool isColumnSum = form.levels[index] == Level::Column;
      const bool isSource = op.name == "load" || op.name == "constant";
      loops.push_back(isSource || isColumnSum ? nullptr : findVectorLoop(op));
      if (form.levels[index] != Level::Row || isRowReduction(op))
        for (const int32_t operand : op.operands)
          isSpread[operand] = form.levels[operand] == Level::Row;
    }
  }

  void run() const {
    const int64_t height =
        form.sumsColumns ? ceilDiv(rows, form.parts)
                         : std::min(rows, ceilDiv(kElementsPerTask, width));
    const int64_t parts = form.sumsColumns ? form.parts : ceilDiv(rows, height);
    const int64_t span = width * ceilDiv(kElementsPerTask, width * height);
    const int64_t spans = ceilDiv(columns, span);
    call.threads.forEach(parts * spans, [&](int64_t task) {
      const int64_t start = task % spans * span;
      const int64_t end = std::min(start + span, columns);
      for (int64_t column = start; column < end; column += width)
        runTile(task / spans, height, column, std::min(width, end - column));
    });
  }

private:
  void runTile(int64_t part, int64_t height, int64_t column,
               int64_t count) const {
    thread_local std::vector<int64_t> storage;
    storage.resize(std::max(storage.size(), body.ops.size() * width));
    int64_t *registers = storage.data();
    for (size_t index = 0; index < body.ops.size(); ++index)
      if (form.levels[index] == Level::Column)
        std::fill_n(registers + index * width, width, 0);

    const int64_t end = std::min((part + 1) * height, rows);
    for (int64_t row = part * height; row < end; ++row) {
      for (size_t index = 0; index < body.ops.size(); ++index)
        runOp(index, registers, row, column, count);
      // Stores follow all loads, so a result may overwrite an operand.
      for (size_t output = 0; output < call.outputs.size(); ++output)
        if (form.levels[body.results[output]] != Level::Column)
          store(output, registers, row, column, count);
    }
    for (size_t output = 0; output < call.outputs.size(); ++output)
      if (const int32_t result = body.results[output];
          form.levels[result] == Level::Column)
        call.outputs[output].store(part * form.columns + column, count,
                                   registers + result * width, DType::F32);
  }

  void runOp(size_t index, int64_t *registers, int64_t row, int64_t column,
             int64_t count) const {
    const format::ScalarOpT &op = *body.ops[index];
    const Level level = form.levels[index];
    const DType type = registerType(op);
    void *result = registers + index * width;
    Operands operands{};
    for (size_t slot = 0; slot < op.operands.size() && slot < 3; ++slot)
      operands[slot] = registers + op.operands[slot] * width;

    if (loops[index]) {
      loops[index](op, operands, result,
                   level == Level::Row && !isRowReduction(op) ? 1 : count);
    } else if (level == Level::Column) {
      const auto *values = static_cast<const float *>(operands[0]);
      auto *sums = static_cast<float *>(result);
      std::transform(values, values + count, sums, sums, std::plus<>());
    } else if (level == Level::Element) {
      call.inputs[op.integer].load(row * form.columns + column, count, result,
                                   type);
    } else if (op.name == "load") {
      call.inputs[op.integer].load(row, 1, result, type);
    } else if (type == DType::F32) {
      *static_cast<float *>(result) = static_cast<float>(op.real);
    } else {
      *static_cast<int64_t *>(result) = op.integer;
    }
    if (isSpread[index])
      spread(result, type, count);
  }

  static void spread(void *values, DType type, int64_t count) {
    const auto repeatFirst = [&](auto *first) {
      std::fill_n(first + 1, count - 1, +*first);
    };
    if (type == DType::F32)
      repeatFirst(static_cast<float *>(values));
    else
      repeatFirst(static_cast<int64_t *>(values));
  }

  void store(size_t output, const int64_t *registers, int64_t row,
             int64_t column, int64_t count) const {
    const Tensor &tensor = call.outputs[output];
    const int32_t result = body.results[output];
    const void *values = registers + result * width;
    const DType type = registerType(*body.ops[result]);
    if (form.isPerElement(*tensor.view))
      tensor.store(row * form.columns + column, count, values, type,
                   form.levels[result] == Level::Row ? 0 : 1);
    else if (column == 0)
      tensor.store(row, 1, values, type);
  }

  const Call &call;
  FusedForm form;
  const format::BodyT &body;
  /// Those that run.
  int64_t rows;
  int64_t columns;
  /// The elements in a register.
  int64_t width;
  std::vector<VectorLoop> loops;
  /// Whether a value per row is repeated for an op that works per element.
  std::vector<bool> isSpread;
};

} // namespace

void run(const Call &call) { Interpreter(call).run(); }

} // namespace memopt::cpu::fused
