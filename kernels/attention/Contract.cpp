#include "kernels/attention/Contract.h"

#include <algorithm>

namespace memopt {

static bool has(const View &view, const Dimensions &shape, DType dtype) {
  return view.shape == shape && view.dtype == dtype;
}

AttentionForm::AttentionForm(const Launch &launch)
    : isGradient(launch.kernel == "attention_grad"),
      bias(findOperand(launch.inputs, "bias")),
      randomKeys(findOperand(launch.inputs, "random_keys")),
      blocks(findOperand(launch.inputs, "blocks")),
      causal(flagAttribute(launch, "causal")),
      window(integerAttribute(launch, "window")),
      blockSize(integerAttribute(launch, "block_size")),
      scale(static_cast<float>(realAttribute(launch, "scale"))),
      dropout(realAttribute(launch, "dropout")),
      usesCudnn(flagAttribute(launch, "cudnn")),
      isTiled(flagAttribute(launch, "tiled")),
      mmaDepth(integerAttribute(launch, "mma_depth")) {
  const auto &inputs = launch.inputs;
  require(inputs[Query]->shape.size() == 4 && inputs[Value]->shape.size() == 4,
          "takes tensors of [batch, position, head, feature]");
  batch = inputs[Query]->shape[0];
  queries = inputs[Query]->shape[1];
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

  require(bias < 0 || has(*inputs[bias], {batch, heads, queries, keys}, dtype),
          "needs a bias of [batch, head, query, key]");
  require(dropout >= 0 && dropout < 1 && (dropout > 0) == (randomKeys >= 0) &&
              (randomKeys < 0 ||
               has(*inputs[randomKeys], {batch, heads}, DType::I64)),
          "needs a dropout in [0, 1), and with one above 0 random keys of "
          "[batch, head]");
  require(window >= 0 && window <= INT32_MAX && blockSize >= 0 &&
              blockSize <= INT32_MAX,
          "needs a window and a block size in [0, 2^31)");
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

/// Keys past the last query are global.
static int64_t countKeys(const AttentionForm &form, int64_t inWindow,
                         int64_t inBlocks) {
  const int64_t globals = std::max<int64_t>(form.keys - form.queries, 0);
  return std::min({form.keys, form.window > 0 ? inWindow + globals : form.keys,
                   form.blockSize > 0 ? inBlocks : form.keys});
}

int64_t AttentionForm::countKeysSeen() const {
  return countKeys(*this, 2 * window + 1,
                   checkedProduct(listLength, blockSize));
}

int64_t AttentionForm::countKeysVisited() const {
  return countKeys(
      *this, 2 * (window + kTileRows),
      checkedProduct(listLength + 2, std::max(blockSize, kTileRows)));
}

} // namespace memopt

namespace memopt::kernels::attention {
namespace {

void amendWork(const Launch &launch, Work &work) {
  const AttentionForm form(launch);
  // The gradient has five products where the forward pass has two.
  work.flops = realProduct(form.isGradient ? 5 : 2, form.causal ? 0.5 : 1,
                           form.batch, form.heads, form.queries,
                           form.countKeysSeen(), form.keySize + form.valueSize);
  const double ofKernel = !form.isTiled ? 1 : form.mmaDepth > 0 ? 3 : 30;
  work.slowdown = realProduct(ofKernel, form.countKeysVisited()) /
                  realProduct(form.countKeysSeen());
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
                                       {"blocks", Arity::Optional}},
                            .outputs = {{"output"}, {"log_sum_exp"}},
                            .attributes = {{"scale", Real},
                                           {"causal", Flag},
                                           {"dropout", Real},
                                           {"window", Integer},
                                           {"block_size", Integer},
                                           {"cudnn", Flag},
                                           {"tiled", Flag},
                                           {"mma_depth", Integer}},
                            .checkShapes = decode<AttentionForm>,
                            .amendWork = amendWork};
  Contract backward = forward;
  backward.name = "attention_grad";
  backward.inputs.insert(backward.inputs.begin() + AttentionForm::Output,
                         {{"output"}, {"log_sum_exp"}, {"output_grad"}});
  backward.outputs = {{"query_grad"}, {"key_grad"}, {"value_grad"}};
  return {forward, backward};
}

} // namespace memopt::kernels::attention
