#include "FusedBuilder.h"

#include "Transforms/Rewriting.h"
#include "memopt/Dialect/Graph/Functions.h"

using namespace mlir;

namespace memopt {

using namespace graph;

FusedBuilder::FusedBuilder(MLIRContext *context, int64_t rows, int64_t columns)
    : rows(rows), columns(columns), b(context),
      body(std::make_unique<Block>()) {
  b.setInsertionPointToEnd(body.get());
}

Value FusedBuilder::argumentFor(Value operand) {
  const Layout layout = layoutOf(operand);
  for (const auto [input, argument] : llvm::zip(inputs, body->getArguments()))
    if (readAlike(layoutOf(input), layout))
      return argument;
  inputs.push_back(operand);
  return body->addArgument(scalarTypeOf(elementOf(operand)), b.getUnknownLoc());
}

void FusedBuilder::addResult(Value scalar, Type type) {
  yielded.push_back(scalar);
  types.push_back(type);
}

FusedOp FusedBuilder::finish(graph::Builder &outer, int64_t parts) {
  YieldOp::create(b, b.getUnknownLoc(), yielded);
  auto fused = outer.make<FusedOp>(types, inputs, rows, columns, parts);
  fused.getScalars().push_back(body.release());
  return fused;
}

} // namespace memopt
