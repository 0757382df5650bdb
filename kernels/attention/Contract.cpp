#include "kernels/attention/Contract.h"

#include "kernels/attention/Tiles.h"

#include <algorithm>
#include <cmath>

namespace memopt {

static bool has(const View &view, const Dimensions &shape, DType dtype) {
  return view.shape == shape && view.dtype == dtype;
}

AttentionForm::AttentionForm(const Launch &launch)
    : isGradient(launch.kernel == "attention_grad"),
      bias(findOperand(launch.inputs, "bias")),
      randomKeys(findOperand(launch.inputs, "random_keys")),
      blocks(findOperand(launch.inputs, "blocks")),
      sinks(findOperand(launch.inputs, "sinks")),
      spans(findOperand(launch.inputs, "spans")),
      causal(flagAttribute(launch, "causal")),
      window(integerAttribute(launch, "window")),
      ahead(integerAttribute(launch, "window_ahead")),
      blockSize(integerAttribute(launch, "block_size")),
      usualLength(integerAttribute(launch, "usual_length")),
      scale(static_cast<float>(realAttribute(launch, "scale"))),
      softcap(static_cast<float>(realAttribute(launch, "softcap"))),
      dropout(realAttribute(launch, "dropout")),
      usesCudnn(flagAttribute(launch, "cudnn")),
      isTiled(flagAttribute(launch, "tiled")),
      mmaDepth(integerAttribute(launch, "mma_depth")),
      hasWarpGroups(flagAttribute(launch, "warp_groups")),
      sharedBytes(integerAttribute(launch, "shared_bytes")) {
  const auto &inputs = launch.inputs;
  require(inputs[Query]->shape.size() == 4 && inputs[Value]->shape.size() == 4,
          "takes tensors of [batch, position, head, feature]");
  batch = groups = inputs[Query]->shape[0];
  queries = slots = inputs[Query]->shape[1];
  heads = inputs[Query]->shape[2];
  keySize = inputs[Query]->shape[3];
  keys = inputs[Value]->shape[1];
  keyHeads = inputs[Value]->shape[2];
  valueSize = inputs[Value]->shape[3];
  dtype = inputs[Query]->dtype;
  require(isFloat(dtype) && heads % keyHeads == 0 &&
              has(*inputs[Key], {batch, keys, keyHeads, keySize}, dtype) &&
              has(*inputs[Value], {batch, keys, keyHeads, valueSize}, dtype),
          "needs keys and values that suit the query");

  const View &output = isGradient ? *inputs[Output] : *launch.outputs[0];
  require(has(output, {batch, queries, heads, valueSize}, dtype) &&
              has(isGradient ? *inputs[LogSumExp] : *launch.outputs[1],
                  {batch, heads, queries}, DType::F32),
          "needs an output and statistics for each query");
  for (const Input input : {Query, Key, Value})
    require(!isGradient ||
                (has(*launch.outputs[input], inputs[input]->shape, dtype) &&
                 has(*inputs[OutputGradient], output.shape, dtype)),
            "needs each gradient to have its tensor's type");

  if (isPacked()) {
    const Dimensions &shape = inputs[spans]->shape;
    require(shape.size() == 3 && keys == slots && blocks < 0 &&
                has(*inputs[spans], {groups, shape[1], 2}, DType::I32),
            "needs i32 spans of [micro-batch, row, 2], with a key for each "
            "query and no blocks");
    batch = shape[1];
    queries = keys = integerAttribute(launch, "row_length");
    require(queries > 0 && queries <= slots,
            "needs, with spans, a row length that its slots can hold");
  }
  require(sinks < 0 || (inputs[sinks]->shape == Dimensions{heads} &&
                        isFloat(inputs[sinks]->dtype)),
          "needs a sink for each head");
  require(
      softcap >= 0 && std::isfinite(softcap) && (softcap == 0 || scale > 0),
      "needs a finite soft cap of at least 0, and with one a scale above 0");
  require(bias < 0 || has(*inputs[bias], {batch, heads, queries, keys}, dtype),
          "needs a bias of [batch, head, query, key]");
  require(dropout >= 0 && dropout < 1 && (dropout > 0) == (randomKeys >= 0) &&
              (randomKeys < 0 ||
               has(*inputs[randomKeys], {batch, heads}, DType::I64)),
          "needs a dropout in [0, 1), and with one above 0 random keys of "
          "[batch, head]");
  require(window >= 0 && window <= INT32_MAX && blockSize >= 0 &&
              blockSize <= INT32_MAX && ahead >= 0 && ahead <= INT32_MAX,
          "needs a window and a block size in [0, 2^31)");
  ahead = window > 0 && ahead > 0 ? ahead : window;
  usualLength =
      std::clamp<int64_t>(usualLength > 0 ? usualLength : keys, 1, keys);
  if (blocks >= 0 && !inputs[blocks]->shape.empty())
    listLength = inputs[blocks]->shape.back();
  require((blockSize > 0) == (blocks >= 0) &&
              (blocks < 0 ||
               has(*inputs[blocks],
                   {batch, heads, ceilDiv(queries, blockSize), listLength},
                   DType::I32)),
          "needs, with a block size, i32 lists of [batch, head, block of "
          "queries, entry]");
}

/// On average, a query has this many keys within `reach` on one side.
static double countOnOneSide(int64_t length, int64_t reach) {
  const auto near = static_cast<double>(std::min(reach, length));
  return near - near * near / realProduct(2, length);
}

double AttentionForm::countKeysSeen() const {
  if (blockSize > 0)
    return std::min(realProduct(keys), realProduct(listLength, blockSize));
  if (window == 0)
    return realProduct(usualLength, causal ? 0.5 : 1);
  // Keys past the last query are global.
  const int64_t length = std::min(usualLength, queries);
  return countOnOneSide(length, window) +
         (causal ? 0 : countOnOneSide(length, ahead)) +
         realProduct(usualLength - length);
}

double AttentionForm::countKeysVisited() const {
  if (blockSize > 0)
    return std::min(
        realProduct(keys),
        realProduct(listLength + 2, std::max(blockSize, kTileRows)));
  // A tile on an edge is visited whole.
  const double withEdges = countKeysSeen() + kTileRows;
  return causal || isPacked() ? withEdges
                              : std::min(withEdges, realProduct(usualLength));
}

} // namespace memopt

namespace memopt::kernels::attention {
namespace {

/// The time that a kernel takes for the keys that it visits, over that of a
/// large product with as many flops. docs/figures.md has the measurements.
double priceKernel(const AttentionForm &form) {
  if (form.usesCudnn)
    return form.bias >= 0 || form.keySize > 128 ? 1.9 : 1;
  if (!form.isTiled)
    return form.sharedBytes == 0 ? 1 : form.dtype == DType::F32 ? 70 : 600;
  if (form.mmaDepth == 0)
    return 30;
  const double ofProducts = form.hasWarpGroups ? 1.45 : 2.5;
  return ofProducts * countRepeatedWork(form);
}

void amendWork(const Launch &launch, Work &work) {
  const AttentionForm form(launch);
  // The gradient has five products where the forward pass has two.
  const double perPair =
      realProduct(form.isGradient ? 5 : 2, form.keySize + form.valueSize);
  work.flops = realProduct(perPair, form.groups, form.slots, form.heads,
                           form.countKeysSeen());
  work.slowdown =
      priceKernel(form) * form.countKeysVisited() / form.countKeysSeen();
  if (form.usesCudnn || form.mmaDepth > 0 || form.sharedBytes == 0)
    return;
  if (form.dtype == DType::F32)
    work.slowPath = "attention in fp32 runs without tensor cores";
  else if (form.isTiled)
    work.slowPath = "this card has no tensor cores that attention can use";
  else
    work.slowPath = "attention runs without tensor cores, since its head size "
                    "is no multiple of 8, or too large for the card";
}

void checkKernel(const Launch &launch) {
  const AttentionForm form(launch);
  require(!form.usesCudnn || (!form.isPacked() && form.sinks < 0 &&
                              form.softcap == 0 && form.blocks < 0),
          "has a pattern that cuDNN does not take");
}

int64_t countSlots(const Launch &launch) {
  const AttentionForm form(launch);
  return form.isPacked() && form.groups == 1 ? form.slots : 0;
}

} // namespace

std::vector<Contract> listContracts() {
  using enum AttributeKind;
  const Contract forward = {.name = "attention",
                            .inputs = {{"query"},
                                       {"key"},
                                       {"value"},
                                       {"bias", Arity::Optional},
                                       {"random_keys", Arity::Optional},
                                       {"blocks", Arity::Optional},
                                       {"sinks", Arity::Optional},
                                       {"spans", Arity::Optional}},
                            .outputs = {{"output"}, {"log_sum_exp"}},
                            .attributes = {{"scale", Real},
                                           {"causal", Flag},
                                           {"dropout", Real},
                                           {"window", Integer},
                                           {"window_ahead", Integer},
                                           {"block_size", Integer},
                                           {"softcap", Real},
                                           {"row_length", Integer},
                                           {"usual_length", Integer},
                                           {"cudnn", Flag},
                                           {"tiled", Flag},
                                           {"mma_depth", Integer},
                                           {"warp_groups", Flag},
                                           {"shared_bytes", Integer}},
                            .checkShapes = decode<AttentionForm>,
                            .checkLaunch = checkKernel,
                            .amendWork = amendWork,
                            .measureLeading = countSlots};
  Contract backward = forward;
  backward.name = "attention_grad";
  backward.inputs.insert(backward.inputs.begin() + AttentionForm::Output,
                         {{"output"}, {"log_sum_exp"}, {"output_grad"}});
  backward.outputs = {{"query_grad"}, {"key_grad"}, {"value_grad"}};
  return {forward, backward};
}

} // namespace memopt::kernels::attention
