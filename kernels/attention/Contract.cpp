#include "kernels/attention/Contract.h"

#include <algorithm>

namespace memopt {

using Shape = std::vector<int64_t>;

AttentionForm::AttentionForm(const Launch &launch)
    : isGradient(launch.outputs.size() == 3),
      causal(integerAttribute(launch, "causal") != 0),
      window(integerAttribute(launch, "window")),
      blockSize(integerAttribute(launch, "block_size")),
      scale(static_cast<float>(realAttribute(launch, "scale"))),
      dropout(realAttribute(launch, "dropout")) {
  const auto &inputs = launch.inputs;
  requireForm(launch, inputs.size() >= 3 && inputs[Query]->shape.size() == 4 &&
                          inputs[Value]->shape.size() == 4);
  batch = inputs[Query]->shape[0];
  queries = inputs[Query]->shape[1];
  heads = inputs[Query]->shape[2];
  keySize = inputs[Query]->shape[3];
  keys = inputs[Value]->shape[1];
  keyHeads = inputs[Value]->shape[2];
  valueSize = inputs[Value]->shape[3];
  dtype = inputs[Query]->dtype;

  const std::vector<Shape> given = {{batch, queries, heads, keySize},
                                    {batch, keys, keyHeads, keySize},
                                    {batch, keys, keyHeads, valueSize}};
  const std::vector<Shape> made = {{batch, queries, heads, valueSize},
                                   {batch, heads, queries}};
  std::vector<Shape> shapes = given;
  if (isGradient)
    shapes.insert(shapes.end(), {made[0], made[1], made[0]});
  if (inputs.size() >
      shapes.size() + (dropout > 0 ? 1 : 0) + (blockSize > 0 ? 1 : 0)) {
    bias = static_cast<int>(shapes.size());
    shapes.push_back({batch, heads, queries, keys});
  }
  if (dropout > 0) {
    randomKeys = static_cast<int>(shapes.size());
    shapes.push_back({batch, heads});
  }
  if (blockSize > 0) {
    requireForm(launch, inputs.back()->dtype == DType::I32 &&
                            inputs.back()->shape.size() == 4);
    blocks = static_cast<int>(shapes.size());
    listLength = inputs.back()->shape[3];
    shapes.push_back({batch, heads, ceilDiv(queries, blockSize), listLength});
  }
  const auto shapeOf = [](const auto &view) { return view->shape; };
  requireForm(launch,
              std::ranges::equal(inputs, shapes, {}, shapeOf) &&
                  std::ranges::equal(launch.outputs, isGradient ? given : made,
                                     {}, shapeOf) &&
                  heads % keyHeads == 0 && window >= 0 && window <= INT32_MAX &&
                  blockSize >= 0 && blockSize <= INT32_MAX);
}

} // namespace memopt
