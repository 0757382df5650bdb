#include "GradientSums.h"

#include "Shares.h"
#include "Transforms/Rewriting.h"

#include <numeric>

using namespace mlir;

namespace memopt {
namespace {

using namespace graph;

/// Whether only the one reader of `value` sees the value under its views.
bool isSoleView(Value value) {
  auto view = value.getDefiningOp<ViewLike>();
  return value.hasOneUse() && (!view || isSoleView(view->getOperand(0)));
}

/// This rank's term of a gradient as a collective takes it, dense and in f32.
/// It is made where the term is, so that no narrower copy waits.
Value buildTerm(Value gradient) {
  Value source = sourceOf(gradient);
  graph::Builder b(OpBuilder(source.getContext()), source.getLoc());
  b.setInsertionPointAfterValue(source);
  auto product = source.getDefiningOp<MatmulOp>();
  if (product && !product.getBias() && isSoleView(gradient))
    source.setType(typeOf(source).clone(b.getF32Type()));
  const Value term = b.replayViews(gradient, source);
  const Layout layout = layoutOf(term);
  return elementOf(term).isF32() && layout.root == source &&
                 layout.coversRoot() && !source.getDefiningOp<ReadOp>()
             ? term
             : b.copy(term, b.getF32Type());
}

/// The collective stands at `b`, late enough to end no group of fused ops.
Value scatterSum(graph::Builder &b, Value gradient, int64_t length) {
  Value term = buildTerm(gradient);
  graph::Builder early = b;
  early.setInsertionPointAfterValue(term);
  term = padToShares(early, term, length);
  return b.make<ReduceScatterOp>(typeOf(term).clone(Shape{length}), term)
      .getResult(0);
}

/// Makes a loop over micro-batches add up shares of a gradient, if it does all
/// the adding. Null otherwise.
Value scatterInLoop(Value gradient, int64_t length) {
  auto sum = dyn_cast<OpResult>(sourceOf(gradient));
  if (!sum || !isBatchLoop(sum.getOwner()) || !isSoleView(gradient))
    return nullptr;
  auto loop = cast<LoopOp>(sum.getOwner());
  const unsigned index = sum.getResultNumber();
  Operation *next = loop.getBody()->getTerminator();
  const ValueRange terms = matchMap(next->getOperand(index), Function::Add);
  if (index >= loop.getSums() || terms.empty())
    return nullptr;
  Value running = terms[0];
  const Value part = terms[1];
  graph::Builder b(next);
  b.location = part.getLoc();
  // The old sum passes the part on, and is erased once nothing names it.
  Operation *oldSum = next->getOperand(index).getDefiningOp();
  const Value whole = b.replayViews(gradient, part);
  next->setOperand(index, whole);
  oldSum->erase();
  const Value share = scatterSum(b, whole, length);
  running.setType(share.getType());
  sum.setType(share.getType());
  next->setOperand(index, b.add(running, share));
  return sum;
}

/// A share of a table's gradient from the rows that all ranks looked up, where
/// those are less than half the table. The whole gradient then never exists.
Value scatterAllRows(Value gradient, int64_t length) {
  auto scatter = gradient.getDefiningOp<ScatterAddOp>();
  // Of packed rows, the ranks could not leave out the slots that are unused.
  if (!scatter || !gradient.hasOneUse() || scatter.getAxis() != 0 ||
      isPacked(scatter->getParentOfType<EntryOp>()))
    return nullptr;
  graph::Builder b(scatter);
  if (2 * b.countRanks() * countOf(scatter.getRows()) > countOf(gradient))
    return nullptr;
  const Value rows = b.stackRanks(scatter.getRows());
  const Value indices = b.stackRanks(scatter.getIndices());

  // A share may begin inside a row, so rows are added in pieces.
  const int64_t entries = shapeOf(gradient)[0];
  const int64_t width = std::gcd(countOf(gradient) / entries, length);
  const int64_t pieces = countOf(gradient) / entries / width;
  const int64_t held = length / width;
  const Value given =
      b.cast(b.reshape(indices, {countOf(indices), 1}), b.getI64Type());
  const Value entry = b.select(b.lt(given, 0), b.add(given, entries), given);
  const Value first = b.mul(b.share(b.iota(b.countRanks()), 0), held);
  const Value piece = b.sub(b.add(b.mul(entry, pieces), b.iota(pieces)), first);
  const Value isOwn = b.map(
      Function::And, {b.le(0, piece), b.ne(entry, scatter.getPaddingIndex())});
  // An index past the end adds nothing.
  const Value share =
      b.make<ScatterAddOp>(typeOf(gradient).clone({held, width}),
                           b.reshape(rows, {countOf(indices), pieces, width}),
                           b.select(isOwn, piece, held), 0, -1);
  return b.reshape(share, length);
}

} // namespace

Value sumGradient(graph::Builder &b, Value term, int64_t length,
                  bool eachTurn) {
  // Atomic adds would round differently on each rank, and replicas must not.
  if (length == 0)
    return b.sumOverRanks(buildTerm(term));
  if (const Value sum = scatterAllRows(term, length))
    return sum;
  const Value sum = eachTurn ? scatterInLoop(term, length) : nullptr;
  return sum ? sum : scatterSum(b, term, length);
}

} // namespace memopt
