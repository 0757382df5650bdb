#include "LoopBuilder.h"

#include "Rewriting.h"
#include "memopt/Dialect/Graph/Constants.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {

using namespace graph;

std::optional<LoopAxis>
findLoopAxis(Operation *op, int64_t parts,
             function_ref<bool(const LoopAxis &)> suits) {
  auto sliceable = dyn_cast<Sliceable>(op);
  if (sliceable)
    for (const LoopAxis &axis : sliceable.getLoopAxes())
      if (axis.extent % parts == 0 && suits(axis))
        return axis;
  return std::nullopt;
}

bool isWeight(Value value) {
  Operation *op = outerSourceOf(value).getDefiningOp();
  auto map = dyn_cast_or_null<MapOp>(op);
  return isa_and_nonnull<ReadOp, DequantizeOp>(op) ||
         (map && map.getFunction() == Function::Copy &&
          isWeight(map.getInputs()[0]));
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
    : chunking(chunking), location(location),
      b(OpBuilder(location.getContext()), location) {
  b.setInsertionPointToEnd(body.get());
}

Value LoopBuilder::capture(Value outer) {
  if (captures.insert(outer))
    return body->insertArgument(captures.size() - 1, outer.getType(),
                                outer.getLoc());
  return body->getArgument(llvm::find(captures, outer) - captures.begin());
}

Value LoopBuilder::cloneInParts(Value result, const LoopAxis &axis) {
  Operation *op = result.getDefiningOp();
  Operation *clone = clones.lookup({op, axis.results[0]});
  if (!clone) {
    SmallVector<Value> operands;
    for (const auto [operand, cut] :
         llvm::zip(op->getOperands(), axis.operands))
      operands.push_back(bringIn(operand, cut));
    clone = cast<Sliceable>(op).buildSlice(b, axis, chunking.parts, operands);
    clones[{op, axis.results[0]}] = clone;
  }
  return clone->getResult(cast<OpResult>(result).getResultNumber());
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
  if (axis == kWhole)
    return buildWhole(value);
  const Value source = sourceOf(value);
  Operation *op = value.getDefiningOp();
  if (chunking.inner.lookup_or(value, kWhole) == axis)
    return cloneInParts(value, chunking.members.at(op));
  if (countOf(source) >= chunking.largeCount && source.getDefiningOp<MapOp>() &&
      !isWeight(source))
    if (const auto cut =
            findLoopAxis(op, chunking.parts, [&](const LoopAxis &each) {
              return each.results[0] == axis;
            }))
      return cloneInParts(value, *cut);
  return b.make<PartOp>(typeOf(value).clone(shape), bringIn(value, kWhole),
                        axis);
}

Value LoopBuilder::buildWhole(Value value) {
  Operation *op = value.getDefiningOp();
  // An outer loop's part is copied, but for the axes along which it repeats.
  if (isa_and_nonnull<PartOp>(op)) {
    graph::Builder outer(op->getNextNode());
    return b.broadcast(capture(narrow(outer, value, findRepeatedAxes(value))),
                       shapeOf(value));
  }
  const bool isView =
      isa_and_nonnull<ViewLike>(op) && layoutOf(value).root != value;
  const bool isRepeated = chunking.roundsWeights &&
                          isa_and_nonnull<DequantizeOp, MapOp>(op) &&
                          isWeight(value);
  if (!isView && !isRepeated && !isa_and_nonnull<IotaOp>(op))
    return capture(value);
  const auto operands =
      llvm::map_to_vector(op->getOperands(), [&](Value operand) {
        return bringIn(operand, kWhole);
      });
  Operation *clone = b.clone(*op);
  clone->setOperands(operands);
  return clone->getResult(0);
}

void LoopBuilder::addResult(Value value) {
  const LoopAxis &axis = chunking.members.at(value.getDefiningOp());
  const int64_t cut = cutOf(value, axis);
  Value part = cloneInParts(value, axis);
  if (cut != kWhole) {
    stacks.push_back({value, part, cut});
    return;
  }
  const Type type =
      typeOf(value).clone(isFloat(value) ? b.getF32Type() : elementOf(value));
  if (isa<MatmulOp, ExpertOuterOp>(part.getDefiningOp()))
    part.setType(type);
  b.location = value.getLoc();
  sums.push_back(
      {value, b.add(body->addArgument(type, value.getLoc()), part), cut});
  b.location = location;
}

void LoopBuilder::addStream(Value value, int64_t port) {
  b.make<EmitOp>(b.cast(bringIn(value, 0), b.getF32Type()), port);
}

Value unstack(graph::Builder &b, Value stack, ArrayRef<int64_t> part,
              int64_t axis, ArrayRef<int64_t> whole) {
  Shape shape(part);
  shape.insert(shape.begin(), whole[axis] / part[axis]);
  Shape order = llvm::to_vector<4>(llvm::seq(std::ssize(shape)));
  std::rotate(order.begin(), order.begin() + 1, order.begin() + 1 + axis);
  return b.reshape(b.transpose(b.reshape(stack, shape), order), whole);
}

LoopOp LoopBuilder::finish(Operation *after) {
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
                             std::ssize(sums),
                             LoopKindAttr::get(b.getContext(), chunking.over));
  loop.getContents().push_back(body.release());
  for (auto [result, output] :
       llvm::zip(llvm::concat<Result>(sums, stacks), loop.getOutputs())) {
    if (result.axis == kWhole) {
      if (chunking.roundsSums)
        result.original.replaceAllUsesWith(
            b.cast(output, elementOf(result.original)));
      else
        replaceWithWider(result.original, output);
      continue;
    }
    const bool isInner = chunking.inner.contains(result.original);
    result.original.replaceUsesWithIf(
        unstack(b, output, shapeOf(result.next), result.axis,
                shapeOf(result.original)),
        [&](OpOperand &use) {
          return !isInner || !chunking.members.contains(use.getOwner());
        });
  }
  return loop;
}

} // namespace memopt
