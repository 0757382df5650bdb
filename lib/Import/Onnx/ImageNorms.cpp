#include "Images.h"

#include <cmath>

using namespace mlir;

namespace memopt::import {
namespace {

/// The dynamo exporter writes every batch norm as in evaluation, and tells the
/// mode only by the name of the op that it came from.
bool normalizesByBatch(const Node &n) {
  constexpr StringLiteral kTrainingOp = "_native_batch_norm_legit_functional";
  return n.integer("training_mode", 0) != 0 || n.hasOutput(1) ||
         metadataOf(n.proto, "pkg.torch.onnx.class_hierarchy")
             .contains(kTrainingOp) ||
         StringRef(n.proto.name()).contains(kTrainingOp);
}

/// Moves a running statistic towards the batch's, unless that is not finite. A
/// module that is called twice moves it twice.
void track(const Node &n, graph::ReadOp running, Value statistic,
           double momentum) {
  graph::Builder &b = n.b;
  Value before = running;
  for (graph::AssignOp earlier : llvm::make_early_inc_range(
           b.getInsertionBlock()->getOps<graph::AssignOp>())) {
    if (earlier.getVariable() == running.getVariable()) {
      before = earlier.getValue();
      earlier.erase();
    }
  }
  const Value kept = b.mul(before, momentum);
  const Value after = b.add(kept, b.mul(statistic, 1 - momentum));
  const Value isFinite = b.lt(b.map(Function::Abs, {after}), HUGE_VAL);
  b.make<graph::AssignOp>(running.getVariable(),
                          b.select(isFinite, after, before));
}

Value lowerBatchNorm(const Node &n) {
  graph::Builder &b = n.b;
  const Value image = toChannelsLast(b, imageInput(n, 2, INT64_MAX));
  const int64_t channels = shapeOf(image).back();
  const Value scale = vectorInput(n, 1, channels);
  const Value shift = vectorInput(n, 2, channels);
  const std::array given = {vectorInput(n, 3, channels),
                            vectorInput(n, 4, channels)};
  std::array used = given;
  const bool ofBatch = normalizesByBatch(n);
  const bool tracks = ofBatch && given[0].getDefiningOp<graph::ReadOp>() &&
                      given[1].getDefiningOp<graph::ReadOp>();
  if (ofBatch) {
    const double momentum = n.real("momentum", 0.9);
    const Value moments =
        b.make<graph::MomentsOp>(typeOf(image).clone({2, channels}), image);
    const int64_t rows = countOf(image) / channels;
    // PyTorch tracks the unbiased variance, and the weights return there.
    const std::array<double, 2> corrections = {
        1, static_cast<double>(rows) /
               static_cast<double>(std::max<int64_t>(rows - 1, 1))};
    for (const int index : {0, 1}) {
      used[index] = b.reshape(b.slice(moments, 0, index, 1), channels);
      const Value kept = b.mul(given[index], momentum);
      n.setOutput(index + 1, b.add(kept, b.mul(used[index], 1 - momentum)));
      if (tracks)
        track(n, given[index].getDefiningOp<graph::ReadOp>(),
              b.mul(used[index], corrections[index]), momentum);
    }
  }
  return toChannelsSecond(
      b, b.make<graph::BatchNormOp>(image.getType(), image, scale, shift,
                                    used[0], used[1],
                                    tracks ? ValueRange(given) : ValueRange(),
                                    n.real("epsilon", 1e-5), ofBatch));
}

/// Each group of one image is a row of a layer norm.
Value lowerGroupNorm(const Node &n, int64_t groups, bool scalesGroups) {
  const ArrayRef<int64_t> shape = shapeOf(imageInput(n, 2, INT64_MAX));
  if (groups <= 0 || shape[1] % groups != 0)
    fail(groups, " groups do not divide ", shape[1], " channels");
  const Shape rows = {shape[0], groups, productOf(shape.drop_front()) / groups};
  const int64_t count = scalesGroups ? groups : shape[1];
  const auto asRows = [&](int index) {
    const Value column = n.b.reshape(vectorInput(n, index, count), {count, 1});
    return n.b.reshape(
        n.b.broadcast(column, {shape[0], count, groups * rows[2] / count}),
        rows);
  };
  const Value scale = asRows(1);
  const Value shift = asRows(2);
  return n.b.reshape(n.b.layerNorm(n.b.reshape(n.input(0), rows), scale, shift,
                                   n.real("epsilon", 1e-5), /*rms=*/false),
                     shape);
}

} // namespace

void addImageNormLowerings(Lowerings &to) {
  to["BatchNormalization"] = lowerBatchNorm;
  to["GroupNormalization"] = [](const Node &n) {
    return lowerGroupNorm(n, n.integer("num_groups", 0), n.opset() < 21);
  };
  to["InstanceNormalization"] = [](const Node &n) {
    return lowerGroupNorm(n, shapeOf(imageInput(n, 3, INT64_MAX))[1], true);
  };
}

} // namespace memopt::import
