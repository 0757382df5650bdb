#include "kernels/indexing/Contract.h"

#include <algorithm>
#include <utility>

namespace memopt {

IndexingForm::IndexingForm(const Launch &launch) {
  const bool gathers = launch.kernel == kGather;
  const View &table = *(gathers ? launch.inputs : launch.outputs)[0];
  const View &rows = *(gathers ? launch.outputs : launch.inputs)[0];
  const View &places = *launch.inputs[1];
  const int64_t axis = integerAttribute(launch, "axis");
  require(gathers || table.dtype == DType::F32, "gives f32");
  require(!gathers || rows.dtype == table.dtype, "gives its table's type");
  require(axis >= 0 && axis < std::ssize(table.shape) && !isFloat(places.dtype),
          "needs an axis of the table and integer indices");
  isBatched = flagAttribute(launch, "batched");
  require(!isBatched || (axis == 1 && !places.shape.empty() &&
                         places.shape[0] == table.shape[0]),
          "needs, to be batched, axis 1 and indices for each entry of axis 0");
  const auto own = std::span(places.shape).subspan(isBatched ? 1 : 0);
  Dimensions expected = table.shape;
  expected.insert(expected.erase(expected.begin() + axis), own.begin(),
                  own.end());
  require(rows.shape == expected,
          "needs rows with the indices' axes in place of one");
  const std::span shape(table.shape);
  outer = countElements(shape.first(axis));
  entries = shape[axis];
  inner = countElements(shape.subspan(axis + 1));
  indices = countElements(own);
}

} // namespace memopt

namespace memopt::kernels::indexing {
namespace {

void checkConcat(const Launch &launch) {
  const Dimensions &whole = launch.outputs[0]->shape;
  const int64_t axis = integerAttribute(launch, "axis");
  require(axis >= 0 && axis < std::ssize(whole) &&
              launch.inputs.size() <= kMostConcatInputs,
          "needs an axis of the result, and at most ", kMostConcatInputs,
          " inputs");
  int64_t length = 0;
  for (const auto &input : launch.inputs) {
    Dimensions shape = input->shape;
    if (axis < std::ssize(shape))
      length = checkedSum(length, std::exchange(shape[axis], whole[axis]));
    require(shape == whole, "needs inputs that agree on the other axes");
  }
  require(length == whole[axis], "must be as long as its inputs together");
}

int64_t countIndices(const Launch &launch) {
  const IndexingForm form(launch);
  return form.outer == 1 ? form.indices : 0;
}

int64_t countJoinedRows(const Launch &launch) {
  return countElements(std::span(launch.outputs[0]->shape)
                           .first(integerAttribute(launch, "axis")));
}

void readOnlyWhatIsTaken(const Launch &, Work &work) {
  work.readBytes = std::min(work.readBytes, work.writtenBytes);
}

} // namespace

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  return {{.name = kGather,
           .inputs = {{"table"}, {"indices"}},
           .outputs = {{"result"}},
           .attributes = {{"axis", Integer},
                          {"from_host", Flag},
                          {"batched", Flag}},
           .checkShapes = decode<IndexingForm>,
           .checkLaunch = requireDense,
           .amendWork = readOnlyWhatIsTaken,
           .measureLeading = countIndices},
          {.name = kScatterAdd,
           .inputs = {{"rows"}, {"indices"}},
           .outputs = {{"result"}},
           .attributes = {{"axis", Integer},
                          {"padding_index", Integer},
                          {"batched", Flag}},
           .checkShapes = decode<IndexingForm>,
           .checkLaunch = requireDense,
           .measureLeading = countIndices},
          {.name = kConcat,
           .inputs = {{"inputs", Arity::Many}},
           .outputs = {{"result"}},
           .attributes = {{"axis", Integer}},
           .checkShapes = checkConcat,
           .measureLeading = countJoinedRows}};
}

} // namespace memopt::kernels::indexing
