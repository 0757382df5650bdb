#include "LoopBuilder.h"

#include "memopt/Dialect/Graph/Constants.h"

using namespace mlir;

namespace memopt {

using namespace graph;

constexpr int64_t kWhole = LoopAxis::kNone;

std::optional<LoopAxis>
findLoopAxis(Operation *op, int64_t parts,
             function_ref<bool(const LoopAxis &)> suits) {
  auto sliceable = dyn_cast<Sliceable>(op);
  if (sliceable && op->getNumResults() == 1)
    for (const LoopAxis &axis : sliceable.getLoopAxes())
      if (axis.extent % parts == 0 && suits(axis))
        return axis;
  return std::nullopt;
}

/// Puts a sum in the place of a narrower value, without a rounded copy where
/// the readers take any float.
static void replaceWithWider(Value narrow, Value wide) {
  for (OpOperand *use :
       llvm::to_vector(llvm::make_pointer_range(narrow.getUses()))) {
    Operation *user = use->getOwner();
    if (!isa<ViewLike, MapOp, ReduceOp, GradientOp>(user)) {
      use->set(graph::Builder(user).cast(wide, elementOf(narrow)));
    } else if (isa<ViewLike>(user)) {
      Operation *view = OpBuilder(user).clone(*user);
      view->setOperand(0, wide);
      view->getResult(0).setType(
          typeOf(user->getResult(0)).clone(elementOf(wide)));
      replaceWithWider(user->getResult(0), view->getResult(0));
    } else {
      use->set(wide);
    }
  }
}

LoopBuilder::LoopBuilder(const Chunking &chunking, Location location)
    : chunking(chunking), b(OpBuilder(location.getContext()), location) {
  b.setInsertionPointToEnd(body.get());
}

Value LoopBuilder::capture(Value outer) {
  if (captures.insert(outer))
    return body->insertArgument(captures.size() - 1, outer.getType(),
                                outer.getLoc());
  return body->getArgument(llvm::find(captures, outer) - captures.begin());
}

Value LoopBuilder::cloneInParts(Operation *op, const LoopAxis &axis) {
  SmallVector<Value> operands;
  for (const auto [operand, cut] : llvm::zip(op->getOperands(), axis.operands))
    operands.push_back(bringIn(operand, cut));
  return cast<Sliceable>(op)
      .buildSlice(b, axis, chunking.parts, operands)
      ->getResult(0);
}

Value LoopBuilder::bringIn(Value value, int64_t axis) {
  if (const Value part = known.lookup({value, axis}))
    return part;
  const Value part = buildPart(value, axis);
  return known[{value, axis}] = part;
}

Value LoopBuilder::buildPart(Value value, int64_t axis) {
  Shape shape(shapeOf(value));
  if (axis != kWhole)
    shape[axis] /= chunking.parts;
  if (const std::optional<Number> number = splatOf(value))
    return b.splat(*number, shape, elementOf(value));
  const Value source = sourceOf(value);
  if (axis == kWhole) {
    if (layoutOf(value).root != source)
      return capture(value);
    return b.replayViews(value, source.getDefiningOp<IotaOp>()
                                    ? b.iota(shapeOf(source))
                                    : capture(source));
  }
  Operation *op = value.getDefiningOp();
  if (chunking.inner.contains(value))
    return cloneInParts(op, chunking.members.at(op));
  if (countOf(source) == chunking.largeCount && source.getDefiningOp<MapOp>())
    if (const auto cut =
            findLoopAxis(op, chunking.parts, [&](const LoopAxis &each) {
              return each.results[0] == axis;
            }))
      return cloneInParts(op, *cut);
  return b.make<PartOp>(typeOf(value).clone(shape), bringIn(value, kWhole),
                        axis);
}

void LoopBuilder::addResult(Value value) {
  const LoopAxis &axis = chunking.members.at(value.getDefiningOp());
  const int64_t cut = axis.results[0];
  const Value part = chunking.inner.contains(value)
                         ? bringIn(value, cut)
                         : cloneInParts(value.getDefiningOp(), axis);
  if (cut != kWhole) {
    stacks.push_back({value, b.swapAxes(part, 0, cut), cut});
    return;
  }
  const Type type =
      typeOf(value).clone(isFloat(value) ? b.getF32Type() : elementOf(value));
  const Value sum = body->addArgument(type, value.getLoc());
  auto product = part.getDefiningOp<MatmulOp>();
  sums.push_back(
      {value,
       product && rankOf(product) == 2
           ? b.make<MatmulOp>(type, product.getLhs(), product.getRhs(), sum)
           : b.add(sum, part),
       cut});
}

void LoopBuilder::addStream(Value value, int64_t port) {
  b.make<EmitOp>(b.cast(bringIn(value, 0), b.getF32Type()), port);
}

void LoopBuilder::finish(Operation *after) {
  SmallVector<Value> values;
  SmallVector<Type> types;
  for (const Result &result : llvm::concat<Result>(sums, stacks)) {
    Shape shape(shapeOf(result.next));
    if (result.axis != kWhole)
      shape[0] *= chunking.parts;
    values.push_back(result.next);
    types.push_back(typeOf(result.next).clone(shape));
  }
  b.make<NextOp>(values);
  eraseDeadOps(*body);
  b.setInsertionPointAfter(after);
  auto loop = b.make<LoopOp>(types, captures.getArrayRef(), chunking.parts,
                             std::ssize(sums));
  loop.getContents().push_back(body.release());
  for (auto [result, output] :
       llvm::zip(llvm::concat<Result>(sums, stacks), loop.getOutputs())) {
    if (result.axis == kWhole) {
      replaceWithWider(result.original, output);
      continue;
    }
    const bool isInner = chunking.inner.contains(result.original);
    result.original.replaceUsesWithIf(
        b.swapAxes(output, 0, result.axis), [&](OpOperand &use) {
          return !isInner || !chunking.members.contains(use.getOwner());
        });
  }
}

} // namespace memopt
