#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_CHOOSELAYOUTS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Transposes under a broadcast, whose gradient then sums in the new order.
Value transposeSource(graph::Builder &b, Value value, ArrayRef<int64_t> order) {
  auto repeat = value.getDefiningOp<BroadcastOp>();
  if (!repeat)
    return b.transpose(value, order);
  return b.broadcast(b.transpose(repeat.getSource(), order),
                     llvm::map_to_vector(order, [&](int64_t axis) {
                       return shapeOf(value)[axis];
                     }));
}

class TransposeSinker {
public:
  Value rewrite(graph::Builder &b, Operation *op) {
    if (isa<ChannelsLast>(op))
      images.insert(op->getResult(0));
    const auto *transposed = llvm::find_if(op->getOpOperands(), [&](auto &use) {
      auto transpose = use.get().template getDefiningOp<TransposeOp>();
      return transpose && images.contains(transpose.getSource());
    });
    const bool readsImage = llvm::any_of(
        op->getOperands(), [&](Value each) { return images.contains(each); });
    if (readsImage && isa<MapOp, SliceOp, ConcatOp>(op))
      images.insert(op->getResult(0));
    if (auto transpose = dyn_cast<TransposeOp>(op);
        transpose && transposed != op->getOpOperands().end())
      return b.transpose(transpose.getSource(), transpose.getPermutation());
    if (transposed == op->getOpOperands().end() || readsImage ||
        !isa<MapOp, DropoutOp, SliceOp, ConcatOp>(op))
      return nullptr;
    const ArrayRef<int64_t> back =
        transposed->get().getDefiningOp<TransposeOp>().getPermutation();
    const Value image = buildUnder(b, op, back);
    images.insert(image);
    return b.transpose(image, back);
  }

private:
  /// The op in the order from which `back` leads to its own.
  static Value buildUnder(graph::Builder &b, Operation *op,
                          ArrayRef<int64_t> back) {
    Shape order(back.size());
    for (const auto [to, from] : llvm::enumerate(back))
      order[from] = static_cast<int64_t>(to);
    const auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value operand) {
          return transposeSource(b, operand, order);
        });
    if (auto dropout = dyn_cast<DropoutOp>(op))
      return b.dropout(operands[0], dropout.getRatio(), dropout.getStream());
    if (auto slice = dyn_cast<SliceOp>(op))
      return b.slice(operands[0], back[slice.getAxis()], slice.getStart(),
                     shapeOf(slice)[slice.getAxis()]);
    if (auto concat = dyn_cast<ConcatOp>(op))
      return b.concat(operands, back[concat.getAxis()]);
    auto map = cast<MapOp>(op);
    return b.make<MapOp>(typeOf(operands[0]).clone(elementOf(map)),
                         map.getFunction(), operands);
  }

  /// The values that have their channels last.
  DenseSet<Value> images;
};

struct ChooseLayouts : impl::ChooseLayoutsBase<ChooseLayouts> {
  void runOnOperation() override {
    TransposeSinker sinker;
    rewriteEach(getOperation(), [&](graph::Builder &b, Operation *op) {
      // An earlier entry's dead values are gone, and their addresses reused.
      if (op->getPrevNode() == nullptr)
        sinker = {};
      return sinker.rewrite(b, op);
    });
  }
};

} // namespace
} // namespace memopt
