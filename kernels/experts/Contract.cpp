#include "kernels/dequantize/Contract.h"
#include "kernels/experts/Tiles.h"

namespace memopt {
namespace {

/// Gives the width of an operand that has a row for each pair.
int64_t measureRows(const ExpertsForm &form, const View &rows) {
  require(rows.shape.size() == 3 && rows.shape[0] == form.tokens &&
              rows.shape[1] == form.picks && rows.dtype == form.dtype,
          "needs '", rows.operand,
          "' as [token, choice, feature], in the factors' type");
  return rows.shape[2];
}

void requireWeights(const ExpertsForm &form, const View &weights,
                    int64_t depth) {
  require(weights.shape == Dimensions{form.experts, depth, form.columns} &&
              weights.dtype == form.dtype,
          "needs '", weights.operand,
          "' as [expert, depth, column], in the factors' type");
}

void readEncoding(ExpertsForm &form, const Launch &launch) {
  form.isReversed = flagAttribute(launch, "reversed");
  const int64_t rows = form.isReversed ? form.depth : form.columns;
  const int64_t columns = form.isReversed ? form.columns : form.depth;
  require(columns % kDecodedRun == 0, "decodes rows in runs of ", kDecodedRun);
  form.encoded = readLayout(launch, *launch.inputs[ExpertsForm::kRhs],
                            checkedProduct(form.experts, rows), columns);
}

void readProduct(ExpertsForm &form, const Launch &launch) {
  form.columns = measureRows(form, *launch.outputs[0]);
  if (integerAttribute(launch, "encoding") != 0)
    readEncoding(form, launch);
  else
    requireWeights(form, *launch.inputs[ExpertsForm::kRhs], form.depth);
  form.bias = findOperand(launch.inputs, "bias");
  form.thinLhs = findOperand(launch.inputs, "thin_lhs");
  form.thinRhs = findOperand(launch.inputs, "thin_rhs");
  require(form.bias < 0 || (launch.inputs[form.bias]->shape ==
                                Dimensions{form.experts, form.columns} &&
                            launch.inputs[form.bias]->dtype == form.dtype),
          "needs 'bias' as [expert, column], in the factors' type");
  require((form.thinLhs < 0) == (form.thinRhs < 0),
          "needs both thin factors, or neither");
  if (form.thinLhs < 0)
    return;
  form.thinDepth = measureRows(form, *launch.inputs[form.thinLhs]);
  requireWeights(form, *launch.inputs[form.thinRhs], form.thinDepth);
}

void readOuter(ExpertsForm &form, const Launch &launch) {
  const View &result = *launch.outputs[0];
  form.columns = measureRows(form, *launch.inputs[ExpertsForm::kRhs]);
  require(result.shape == Dimensions{form.experts, form.depth, form.columns} &&
              (result.dtype == form.dtype || result.dtype == DType::F32),
          "gives [expert, depth, column], in the factors' type or f32");
}

} // namespace

ExpertsForm::ExpertsForm(const Launch &launch)
    : isOuter(launch.kernel == kExpertOuter),
      experts(integerAttribute(launch, "experts")),
      dtype(launch.inputs[kLhs]->dtype),
      mmaDepth(integerAttribute(launch, "mma_depth")),
      hasWarpGroups(flagAttribute(launch, "warp_groups")),
      sharedBytes(integerAttribute(launch, "shared_bytes")) {
  const View &choices = *launch.inputs[kChoices];
  require(choices.shape.size() == 2 && !isFloat(choices.dtype) &&
              countElements(choices.shape) <= INT32_MAX / 2,
          "needs 'choices' as [token, choice], with fewer than 2^30 integers");
  require(isFloat(dtype) && experts > 0 && experts <= kMostExperts,
          "multiplies floats, for 1 to ", kMostExperts, " experts");
  tokens = choices.shape[0];
  picks = choices.shape[1];
  depth = measureRows(*this, *launch.inputs[kLhs]);
  (isOuter ? readOuter : readProduct)(*this, launch);
  require(mmaDepth == 0 || suitsTensorCores(*this),
          "needs 16 bits and sizes in multiples of 8 for tensor cores");
}

} // namespace memopt

namespace memopt::kernels::experts {
namespace {

void checkLaunch(const Launch &launch) {
  const ExpertsForm form(launch);
  for (const auto &input : launch.inputs)
    require(input->shape.size() == 3 || isDense(*input), "needs '",
            input->operand, "' to be dense");
}

void amendWork(const Launch &launch, Work &work) {
  const ExpertsForm form(launch);
  const ExpertTiles tiles(form);
  const int64_t pairs = form.countPairs();
  work.flops = realProduct(2, pairs, form.depth + form.thinDepth, form.columns);
  // Half of each expert's last tile is empty, and half of that is skipped.
  const double filled =
      1 + realProduct(0.4, form.isOuter ? ExpertTiles::kStep : tiles.rows,
                      std::min(form.experts, pairs)) /
              realProduct(pairs);
  if (form.mmaDepth > 0) {
    work.slowdown =
        filled * (form.hasWarpGroups ? 1.4 : 1.15) * (form.encoded ? 1.3 : 1);
  } else if (form.sharedBytes > 0) {
    work.slowdown = filled * (work.isHalf ? 25 : 2.5);
    if (work.isHalf && !suitsTensorCores(form))
      work.slowPath = "the sizes of experts are not multiples of 8";
  }
}

int64_t countTokens(const Launch &launch) { return ExpertsForm(launch).tokens; }

} // namespace

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  const Contract outer{.name = kExpertOuter,
                       .inputs = {{"lhs"}, {"rhs"}, {"choices"}},
                       .outputs = {{"result"}},
                       .attributes = {{"experts", Integer},
                                      {"mma_depth", Integer},
                                      {"warp_groups", Flag},
                                      {"shared_bytes", Integer}},
                       .checkShapes = decode<ExpertsForm>,
                       .checkLaunch = checkLaunch,
                       .amendWork = amendWork,
                       .measureLeading = countTokens};
  Contract product = outer;
  product.name = kExpertMatmul;
  for (const std::string_view name : {"bias", "thin_lhs", "thin_rhs"})
    product.inputs.push_back({name, Arity::Optional});
  product.attributes.insert(
      product.attributes.end(),
      {{"encoding", Integer}, {"grouping", Integers}, {"reversed", Flag}});
  return {product, outer};
}

} // namespace memopt::kernels::experts
