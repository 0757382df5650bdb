#include "kernels/thin_pair/Contract.h"

#include <algorithm>

namespace memopt {

ThinPairForm::ThinPairForm(const Launch &launch)
    : isTransposed(flagAttribute(launch, "transposed")) {
  const View &matrix = *launch.inputs[0];
  require(matrix.shape.size() == 2 && launch.inputs[1]->shape.size() == 2 &&
              isFloat(matrix.dtype) && sizeOf(matrix.dtype) == 2,
          "multiplies matrices of 16 bits");
  rows = matrix.shape[0];
  columns = matrix.shape[1];
  rank = launch.inputs[1]->shape[1];
  require(hasType(*launch.inputs[1], {columns, rank}, matrix.dtype) &&
              hasType(*launch.inputs[2], {rows, rank}, matrix.dtype) &&
              hasType(*launch.outputs[0], {rows, rank}, matrix.dtype) &&
              holdsFloats(*launch.outputs[1], isTransposed
                                                  ? Dimensions{rank, columns}
                                                  : Dimensions{columns, rank}),
          "takes [m, n], [n, r] and [m, r], and gives [m, r] and [n, r]");
  require(
      suits(columns, rank),
      "needs columns and a rank that are multiples of 8, the rank up to 32");
}

int64_t ThinPairForm::countBands() const {
  // Two for each of an H100's multiprocessors.
  constexpr int64_t kBlocks = 264;
  constexpr int64_t kLeastRows = 128;
  return std::max<int64_t>(std::min(kBlocks / countStrips(), rows / kLeastRows),
                           1);
}

int64_t ThinPairForm::measureWorkspace() const {
  return (countStrips() * rows + countBands() * columns) * rank *
         int64_t{sizeof(float)};
}

} // namespace memopt

namespace memopt::kernels::thin_pair {
namespace {

void checkLaunch(const Launch &launch) {
  for (const View *view : {launch.inputs[0].get(), launch.inputs[2].get()})
    require(view->strides[1] == 1 && view->strides[0] % 8 == 0 &&
                offsetDivisorOf(*view) % 8 == 0,
            "needs aligned rows in '", view->operand, "'");
}

void amendWork(const Launch &launch, Work &work) {
  const ThinPairForm form(launch);
  work.flops = realProduct(4, form.rows, form.columns, form.rank);
}

int64_t measureLeading(const Launch &launch) {
  return ThinPairForm(launch).rows;
}

} // namespace

std::vector<Contract> listContracts() {
  return {{.name = "thin_pair",
           .inputs = {{"matrix"}, {"by_column"}, {"by_row"}},
           .outputs = {{"for_rows"}, {"for_columns"}},
           .attributes = {{"transposed", AttributeKind::Flag}},
           .checkShapes = decode<ThinPairForm>,
           .checkLaunch = checkLaunch,
           .amendWork = amendWork,
           .measureLeading = measureLeading}};
}

} // namespace memopt::kernels::thin_pair
