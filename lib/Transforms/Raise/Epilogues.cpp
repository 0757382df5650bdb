#include "Epilogues.h"

#include "Transforms/Rewriting.h"
#include "memopt/Dialect/Graph/Constants.h"

using namespace mlir;

namespace memopt {
namespace {

using namespace graph;

/// The product of two matrices that `rows` alone reads, in its own order.
MatmulOp matchProduct(Value rows) {
  auto reshape = rows.getDefiningOp<ReshapeOp>();
  auto product =
      (reshape ? reshape.getSource() : rows).getDefiningOp<MatmulOp>();
  return product && rankOf(product) == 2 && product->hasOneUse() &&
                 rows.hasOneUse()
             ? product
             : nullptr;
}

/// A product with an addend passes the bias on to that.
Value addBias(graph::Builder &b, MatmulOp product, Value bias) {
  if (product.getBias()) {
    auto thin = product.getBias().getDefiningOp<MatmulOp>();
    bias = thin ? addBias(b, thin, bias) : nullptr;
  }
  return bias ? b.matmul(product.getLhs(), product.getRhs(), bias) : nullptr;
}

Value absorbAddend(graph::Builder &b, MatmulOp product, Value addend) {
  const int64_t columns = shapeOf(product)[1];
  if (const Value bias = matchPerColumn(addend, columns))
    return addBias(b, product, b.reshape(bias, columns));
  const MatmulOp thin = matchProduct(addend);
  return thin ? product.buildSumWith(b, thin) : nullptr;
}

/// Scales the input of a product that widens it a lot.
Value absorbScale(graph::Builder &b, MatmulOp product, Value factor) {
  const std::optional<Number> scale = splatOf(factor);
  if (!scale || product.getBias() ||
      4 * product.getDepth() > shapeOf(product)[1] ||
      !sourceOf(product.getLhs()).getDefiningOp<MatmulOp>())
    return nullptr;
  return b.matmul(b.mul(product.getLhs(), static_cast<double>(*scale)),
                  product.getRhs());
}

} // namespace

Value absorbIntoProduct(graph::Builder &b, Value value) {
  for (const Function function : {Function::Add, Function::Mul}) {
    const Value absorbed =
        matchEitherWay(value, function, [&](Value rows, Value other) -> Value {
          const MatmulOp product = matchProduct(rows);
          if (!product)
            return nullptr;
          b.location = product->getLoc();
          return function == Function::Add ? absorbAddend(b, product, other)
                                           : absorbScale(b, product, other);
        });
    b.location = value.getLoc();
    if (absorbed)
      return b.reshape(absorbed, shapeOf(value));
  }
  return nullptr;
}

} // namespace memopt
