// A recurrent layer and its gradient, a step at a time. A row of the reserve is
// [step, direction, slot, unit]: the gates, then an LSTM's cell or the
// recurrent part of a GRU's last gate.

#include "cpu/Kernel.h"
#include "kernels/recurrence/Contract.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace memopt::cpu::recurrence {
namespace {

using Form = RecurrenceForm;
using Cell = Form::Cell;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

/// A matrix with a row for each of the batch.
struct Rows : Matrix {
  Rows(const Form &form, int64_t columns)
      : Matrix{nullptr, form.batch, columns, columns, 1},
        storage(form.batch * columns) {
    data = storage.data();
  }
  Rows(const Rows &) = delete;
  Rows &operator=(const Rows &) = delete;

  void load(const Tensor &tensor, int64_t offset, int64_t stride) const {
    for (int64_t index = 0; index < rows; ++index)
      tensor.load(offset + index * stride, columns, row(index), DType::F32);
  }

  std::vector<float> storage;
};

/// What both passes know of one direction. A turn counts steps in its order.
class Direction {
protected:
  Direction(const Call &call, const Form &form, int64_t direction)
      : call(call), form(form), direction(direction), units(form.units),
        span(form.gates() * units), weights(form.weightCount()),
        input(form, form.features), hidden(form, units), cell(form, units),
        fromInput(form, span), fromHidden(form, span),
        slots(form, form.slots() * units) {
    call.inputs[Form::Weights].load(0, form.weightCount(), weights.data(),
                                    DType::F32);
  }

  Matrix inputMatrix(std::vector<float> &all) const {
    return {&all[form.inputMatrix(direction)], span, form.features,
            form.features, 1};
  }
  Matrix recurrentMatrix(std::vector<float> &all) const {
    return {&all[form.recurrentMatrix(direction)], span, units, units, 1};
  }

  int64_t stepOf(int64_t turn) const {
    return direction == 0 ? turn : form.steps - 1 - turn;
  }
  int64_t inputAt(int64_t turn) const {
    return stepOf(turn) * form.batch * form.features;
  }
  int64_t outputAt(int64_t turn) const {
    return stepOf(turn) * form.batch * outputWidth() + direction * units;
  }
  int64_t outputWidth() const { return form.directions * units; }
  int64_t reserveAt(int64_t turn) const {
    return (stepOf(turn) * form.directions + direction) * slots.columns;
  }
  int64_t stateAt() const { return direction * form.batch * units; }

  /// Loads what a turn reads: its input, and the output of the turn before.
  void loadOperands(int64_t turn, const Tensor &output) const {
    input.load(call.inputs[Form::Input], inputAt(turn), form.features);
    if (turn == 0)
      hidden.load(call.inputs[Form::Hidden], stateAt(), units);
    else
      hidden.load(output, outputAt(turn - 1), outputWidth());
  }

  const Call &call;
  const Form &form;
  int64_t direction;
  int64_t units;
  /// The units of all gates.
  int64_t span;
  std::vector<float> weights;
  Rows input;
  Rows hidden;
  Rows cell;
  /// The two terms of each gate, or their gradients.
  Rows fromInput;
  Rows fromHidden;
  Rows slots;
};

class Forward : Direction {
public:
  Forward(const Call &call, const Form &form, int64_t direction)
      : Direction(call, form, direction) {}

  void run() {
    const Tensor &output = call.outputs[Form::Output];
    if (form.cell == Cell::Lstm)
      cell.load(call.inputs[Form::FirstCell], stateAt(), units);
    for (int64_t turn = 0; turn < form.steps; ++turn) {
      loadOperands(turn, output);
      project(input, inputMatrix(weights), form.inputBias(direction),
              fromInput);
      project(hidden, recurrentMatrix(weights), form.recurrentBias(direction),
              fromHidden);
      for (int64_t row = 0; row < form.batch; ++row)
        for (int64_t unit = 0; unit < units; ++unit)
          hidden.row(row)[unit] = advance(row, unit);
      writeMatrix(hidden, output, outputAt(turn), outputWidth());
      if (form.reserveWidth >= form.reservePerRow())
        writeMatrix(slots, call.outputs[Form::Reserve], reserveAt(turn),
                    form.reserveWidth);
    }
    if (form.cell == Cell::Lstm)
      writeMatrix(cell, call.outputs[Form::LastCell], stateAt(), units);
  }

private:
  void project(const Matrix &rows, const Matrix &matrix, int64_t bias,
               const Matrix &result) const {
    for (int64_t row = 0; row < form.batch; ++row)
      std::copy_n(&weights[bias], span, result.row(row));
    multiply(rows, matrix.transposed(), result, 1, 1);
  }

  /// Gives a unit's output, and fills its slots.
  float advance(int64_t row, int64_t unit) const {
    const float *x = fromInput.row(row) + unit;
    const float *h = fromHidden.row(row) + unit;
    const auto sum = [&](int gate) {
      return x[gate * units] + h[gate * units];
    };
    const auto slot = [&](int index) -> float & {
      return slots.row(row)[index * units + unit];
    };
    if (form.cell == Cell::Lstm) {
      for (const int gate : {0, 1, 3})
        slot(gate) = sigmoid(sum(gate));
      slot(2) = std::tanh(sum(2));
      float &state = cell.row(row)[unit];
      slot(4) = state = slot(1) * state + slot(0) * slot(2);
      return slot(3) * std::tanh(state);
    }
    if (form.cell == Cell::Gru) {
      for (const int gate : {0, 1})
        slot(gate) = sigmoid(sum(gate));
      slot(3) = h[2 * units];
      slot(2) = std::tanh(x[2 * units] + slot(0) * slot(3));
      return (1 - slot(1)) * slot(2) + slot(1) * hidden.row(row)[unit];
    }
    return slot(0) = form.cell == Cell::Tanh ? std::tanh(sum(0))
                                             : std::max(sum(0), 0.0F);
  }
};

class Backward : Direction {
public:
  Backward(const Call &call, const Form &form, int64_t direction)
      : Direction(call, form, direction), outputGradient(form, units),
        hiddenGradient(form, units), cellGradient(form, units),
        inputGradient(form, form.features) {}

  /// The second direction adds to the input's gradient.
  void run(std::vector<float> &weightsGradient) {
    const bool isLstm = form.cell == Cell::Lstm;
    if (isLstm)
      cellGradient.load(call.inputs[Form::LastCellGradient], stateAt(), units);
    for (int64_t turn = form.steps; turn-- > 0;) {
      loadSaved(turn);
      for (int64_t row = 0; row < form.batch; ++row)
        for (int64_t unit = 0; unit < units; ++unit)
          retreat(row, unit);
      multiply(fromHidden, recurrentMatrix(weights), hiddenGradient, 1, 1);
      const Tensor &total = call.outputs[Form::Input];
      if (direction > 0)
        inputGradient.load(total, inputAt(turn), form.features);
      multiply(fromInput, inputMatrix(weights), inputGradient, 1,
               direction > 0 ? 1 : 0);
      writeMatrix(inputGradient, total, inputAt(turn), form.features);
      accumulate(fromInput, input, inputMatrix(weightsGradient),
                 &weightsGradient[form.inputBias(direction)]);
      accumulate(fromHidden, hidden, recurrentMatrix(weightsGradient),
                 &weightsGradient[form.recurrentBias(direction)]);
    }
    writeMatrix(hiddenGradient, call.outputs[Form::Hidden], stateAt(), units);
    if (isLstm)
      writeMatrix(cellGradient, call.outputs[Form::FirstCell], stateAt(),
                  units);
  }

private:
  void loadSaved(int64_t turn) const {
    const Tensor &reserve = call.inputs[Form::SavedReserve];
    loadOperands(turn, call.inputs[Form::SavedOutput]);
    slots.load(reserve, reserveAt(turn), form.reserveWidth);
    outputGradient.load(call.inputs[Form::OutputGradient], outputAt(turn),
                        outputWidth());
    if (form.cell == Cell::Lstm && turn == 0)
      cell.load(call.inputs[Form::SavedFirstCell], stateAt(), units);
    else if (form.cell == Cell::Lstm)
      cell.load(reserve, reserveAt(turn - 1) + span, form.reserveWidth);
  }

  void accumulate(const Matrix &gates, const Matrix &rows, const Matrix &matrix,
                  float *bias) const {
    multiply(gates.transposed(), rows, matrix, 1, 1);
    for (int64_t row = 0; row < form.batch; ++row)
      std::transform(bias, bias + span, gates.row(row), bias, std::plus());
  }

  /// Gives a unit's gates their gradients, and leaves in the states' gradients
  /// what passes by the gates.
  void retreat(int64_t row, int64_t unit) const {
    const auto slot = [&](int index) {
      return slots.row(row)[index * units + unit];
    };
    const auto set = [&](int gate, float value) {
      fromInput.row(row)[gate * units + unit] = value;
      fromHidden.row(row)[gate * units + unit] = value;
    };
    const auto setSigmoid = [&](int gate, float value) {
      set(gate, value * slot(gate) * (1 - slot(gate)));
    };
    float &carried = hiddenGradient.row(row)[unit];
    const float g = outputGradient.row(row)[unit] + std::exchange(carried, 0);
    if (form.cell == Cell::Lstm) {
      const float squashed = std::tanh(slot(4));
      float &state = cellGradient.row(row)[unit];
      state += g * slot(3) * (1 - squashed * squashed);
      setSigmoid(0, state * slot(2));
      setSigmoid(1, state * cell.row(row)[unit]);
      set(2, state * slot(0) * (1 - slot(2) * slot(2)));
      setSigmoid(3, g * squashed);
      state *= slot(1);
    } else if (form.cell == Cell::Gru) {
      const float fresh = g * (1 - slot(1)) * (1 - slot(2) * slot(2));
      setSigmoid(0, fresh * slot(3));
      setSigmoid(1, g * (hidden.row(row)[unit] - slot(2)));
      set(2, fresh);
      fromHidden.row(row)[2 * units + unit] *= slot(0);
      carried = g * slot(1);
    } else if (form.cell == Cell::Tanh) {
      set(0, g * (1 - slot(0) * slot(0)));
    } else {
      set(0, slot(0) > 0 ? g : 0);
    }
  }

  Rows outputGradient;
  Rows hiddenGradient;
  Rows cellGradient;
  Rows inputGradient;
};

} // namespace

void run(const Call &call) {
  const Form form(call.launch);
  if (!form.isGradient)
    return call.threads.forEach(form.directions, [&](int64_t direction) {
      Forward(call, form, direction).run();
    });
  std::vector<float> weightsGradient(form.weightCount());
  for (int64_t direction = 0; direction < form.directions; ++direction)
    Backward(call, form, direction).run(weightsGradient);
  call.outputs[Form::Weights].store(0, form.weightCount(),
                                    weightsGradient.data(), DType::F32);
}

} // namespace memopt::cpu::recurrence
