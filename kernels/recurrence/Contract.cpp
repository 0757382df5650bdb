#include "kernels/recurrence/Contract.h"

#include <algorithm>

namespace memopt {

RecurrenceForm::RecurrenceForm(const Launch &launch)
    : isGradient(launch.kernel == "recurrence_grad"),
      isFrozen(isGradient && flagAttribute(launch, "frozen")) {
  const auto &inputs = launch.inputs;
  const int64_t kind = integerAttribute(launch, "kind");
  require(kind >= 0 && kind <= static_cast<int64_t>(Cell::Gru),
          "has an unknown kind of cell");
  dtype = inputs[Input]->dtype;
  const Dimensions &state = inputs[Hidden]->shape;
  require(inputs[Input]->shape.size() == 3 && state.size() == 3 &&
              isFloat(dtype),
          "takes floats of [step, batch, feature], and states of [direction, "
          "batch, unit]");
  cell = static_cast<Cell>(kind);
  steps = inputs[Input]->shape[0];
  batch = inputs[Input]->shape[1];
  features = inputs[Input]->shape[2];
  directions = state[0];
  units = state[2];
  requireInRange();

  const View &output =
      isGradient ? *inputs[SavedOutput] : *launch.outputs[Output];
  const Dimensions &reserve =
      (isGradient ? inputs[SavedReserve] : launch.outputs[Reserve])->shape;
  require(state[1] == batch &&
              output.shape == Dimensions{steps, batch, directions * units} &&
              reserve.size() == 2 && reserve[0] == batch,
          "needs a state, an output and a reserve for each of the batch");
  reserveWidth = reserve[1];
  require(inputs[Weights]->shape == Dimensions{weightCount()}, "needs ",
          weightCount(), " weights");
  for (const Operand operand : {Input, Weights, Hidden})
    require(!isGradient ||
                (launch.outputs[operand]->shape == inputs[operand]->shape &&
                 inputs[OutputGradient]->shape == output.shape),
            "needs each gradient to have its tensor's type");

  const auto areCells = [&](const auto &views, size_t first, size_t count) {
    const std::span cells = std::span(views).subspan(first);
    return cells.size() == (cell == Cell::Lstm ? count : 0) &&
           std::ranges::all_of(
               cells, [&](const auto &view) { return view->shape == state; });
  };
  require(isGradient ? areCells(inputs, SavedFirstCell, 2) &&
                           areCells(launch.outputs, FirstCell, 1)
                     : areCells(inputs, FirstCell, 1) &&
                           areCells(launch.outputs, LastCell, 1),
          "has cells like its state exactly if it is an LSTM");
  for (const auto *views : {&inputs, &launch.outputs})
    for (const auto &view : *views)
      require(view->dtype == dtype, "needs operands of one type");
}

} // namespace memopt

namespace memopt::kernels::recurrence {
namespace {

void checkLaunch(const Launch &launch) {
  requireDense(launch);
  const RecurrenceForm form(launch);
  require(form.reserveWidth >= form.reservePerRow() ||
              (form.reserveWidth == 1 && !form.isGradient),
          "needs a reserve of ", form.reservePerRow(), " elements a row");
}

void amendWork(const Launch &launch, Work &work) {
  const RecurrenceForm form(launch);
  work.flops = realProduct(form.isGradient && !form.isFrozen ? 4 : 2,
                           form.steps, form.batch, form.weightCount());
}

} // namespace

std::vector<Contract> listContracts() {
  const Contract forward = {
      .name = "recurrence",
      .inputs = {{"input"}, {"weights"}, {"hidden"}, {"cell", Arity::Optional}},
      .outputs = {{"output"}, {"reserve"}, {"last_cell", Arity::Optional}},
      .attributes = {{"kind", AttributeKind::Integer}},
      .checkShapes = decode<RecurrenceForm>,
      .checkLaunch = checkLaunch,
      .amendWork = amendWork};
  Contract backward = forward;
  backward.name = "recurrence_grad";
  backward.inputs = {{"input"},
                     {"weights"},
                     {"hidden"},
                     {"output"},
                     {"reserve"},
                     {"output_grad"},
                     {"cells", Arity::Many}};
  backward.outputs = {{"input_grad"},
                      {"weights_grad"},
                      {"hidden_grad"},
                      {"cell_grad", Arity::Optional}};
  backward.attributes.push_back({"frozen", AttributeKind::Flag});
  return {forward, backward};
}

} // namespace memopt::kernels::recurrence
