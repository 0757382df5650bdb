#include "memopt/Dialect/Graph/Ops.h"

using namespace mlir;

namespace memopt::graph {

bool RoundWeightOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return getEncoding() == Encoding::Plain ? hasAlignedRows(layout)
                                          : layout.isDense();
}

bool RoundWeightOp::isFleeting() { return true; }

int64_t RoundWeightOp::getLaunches() { return 2; }

SmallVector<LoopAxis> Fp8MatmulOp::getLoopAxes() {
  LoopAxis rows{
      {0, LoopAxis::kNone, LoopAxis::kNone}, {0}, shapeOf(getLhs())[0]};
  if (getAddend())
    rows.operands.push_back(0);
  return {rows};
}

bool Fp8MatmulOp::mayOverwrite(unsigned operand, Value /*result*/) {
  return operand == 3;
}

} // namespace memopt::graph
