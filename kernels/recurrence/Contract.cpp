#include "kernels/recurrence/Contract.h"

#include <algorithm>

namespace memopt {

using Shape = std::vector<int64_t>;

RecurrenceForm::RecurrenceForm(const Launch &launch)
    : isGradient(launch.kernel == "recurrence_grad") {
  const auto &inputs = launch.inputs;
  const int64_t kind = integerAttribute(launch, "kind");
  requireForm(launch, kind >= 0 && kind <= static_cast<int64_t>(Cell::Gru) &&
                          inputs.size() > (isGradient ? SavedReserve : 2) &&
                          launch.outputs.size() > Reserve);
  const Shape &reserve =
      (isGradient ? inputs[SavedReserve] : launch.outputs[Reserve])->shape;
  requireForm(launch, inputs[Input]->shape.size() == 3 &&
                          inputs[Hidden]->shape.size() == 3 &&
                          reserve.size() == 2);
  cell = static_cast<Cell>(kind);
  steps = inputs[Input]->shape[0];
  batch = inputs[Input]->shape[1];
  features = inputs[Input]->shape[2];
  directions = inputs[Hidden]->shape[0];
  units = inputs[Hidden]->shape[2];
  reserveWidth = reserve[1];
  dtype = inputs[Input]->dtype;
  requireForm(launch, isInRange() && isFloat(dtype) &&
                          (reserveWidth >= reservePerRow() ||
                           (reserveWidth == 1 && !isGradient)));

  const Shape state = {directions, batch, units};
  const Shape output = {steps, batch, directions * units};
  std::vector<Shape> given = {inputs[Input]->shape, {weightCount()}, state};
  std::vector<Shape> made = {output, {batch, reserveWidth}};
  if (isGradient) {
    std::swap(given, made);
    given.insert(given.begin(), made.begin(), made.end());
    given.push_back(output);
  }
  if (cell == Cell::Lstm) {
    given.insert(given.end(), isGradient ? 2 : 1, state);
    made.push_back(state);
  }
  const auto has = [&](const auto &view, const Shape &shape) {
    return view->shape == shape && view->dtype == dtype && isDense(*view);
  };
  requireForm(launch, std::ranges::equal(inputs, given, has) &&
                          std::ranges::equal(launch.outputs, made, has));
}

} // namespace memopt
