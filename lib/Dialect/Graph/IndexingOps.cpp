#include "memopt/Dialect/Graph/Builder.h"

using namespace mlir;

namespace memopt::graph {

namespace {
struct IndexingAxis {
  int64_t table;
  int64_t indices;
  int64_t rows;
};
} // namespace

/// Where each axis of the rows comes from.
static SmallVector<IndexingAxis> traceAxes(Value rows, Value indices,
                                           int64_t axis, bool isBatched) {
  SmallVector<IndexingAxis> axes;
  const int64_t shared = isBatched ? 1 : 0;
  const int64_t rank = rankOf(indices) - shared;
  for (int64_t cut = 0; cut < rankOf(rows); ++cut) {
    if (cut < shared)
      axes.push_back({cut, cut, cut});
    else if (cut >= axis && cut < axis + rank)
      axes.push_back({LoopAxis::kNone, cut - axis + shared, cut});
    else
      axes.push_back({cut < axis ? cut : cut - rank + 1, LoopAxis::kNone, cut});
  }
  return axes;
}

void GatherOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getTable(), [&]() -> Value {
    return b.make<ScatterAddOp>(getTable().getType().clone(b.getF32Type()),
                                cotangent, getIndices(), getAxis(),
                                getPaddingIndex(), getBatched());
  });
}

SmallVector<LoopAxis> GatherOp::getLoopAxes() {
  return llvm::map_to_vector(
      traceAxes(getResult(), getIndices(), getAxis(), getBatched()),
      [&](IndexingAxis axis) {
        return LoopAxis{{axis.table, axis.indices},
                        {axis.rows},
                        getType().getDimSize(axis.rows)};
      });
}

bool GatherOp::looksUp(unsigned operand) {
  return operand == 0 && getAxis() == 0 && rankOf(getTable()) == 2;
}

void GatherOp::readFromHost() { setFromHost(true); }

int64_t GatherOp::getLinkBytes() {
  return getFromHost() ? bytesOf(getType()) : 0;
}

std::optional<Numbers> GatherOp::evaluate(ArrayRef<const Numbers *> operands) {
  const ArrayRef<int64_t> shape = shapeOf(getTable());
  const int64_t entries = shape[getAxis()];
  const int64_t inner = productOf(shape.drop_front(getAxis() + 1));
  const ArrayRef<Number> table = *operands[0];
  Numbers numbers;
  ArrayRef<Number> indices = *operands[1];
  const size_t each = indices.size() / (getBatched() ? shape[0] : 1);
  for (int64_t first = 0; first < std::ssize(table); first += entries * inner) {
    const ArrayRef<Number> own = indices.take_front(each);
    indices = indices.drop_front(getBatched() ? each : 0);
    for (const Number index : own) {
      if (index < -entries || index >= entries)
        return std::nullopt;
      const int64_t entry = (static_cast<int64_t>(index) + entries) % entries;
      llvm::append_range(numbers, table.slice(first + entry * inner, inner));
    }
  }
  return numbers;
}

void ScatterAddOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  out.add(getRows(), [&]() -> Value {
    if (getPaddingIndex() >= 0) {
      const Value entries = b.positions(getType().getShape(), getAxis());
      cotangent = b.select(b.eq(entries, getPaddingIndex()), 0, cotangent);
    }
    return b.make<GatherOp>(getRows().getType().clone(elementOf(cotangent)),
                            cotangent, getIndices(), getAxis(), -1,
                            /*from_host=*/false, getBatched());
  });
}

/// Its sum cannot grow in place. A batched one sums nothing over the batch.
bool ScatterAddOp::prefersWhole() {
  return !getBatched() && countOf(getRows()) < 2 * countOf(getResult());
}

PrecisionRule ScatterAddOp::getPrecisionRule() { return PrecisionRule::Wide; }

SmallVector<LoopAxis> ScatterAddOp::getLoopAxes() {
  return llvm::map_to_vector(
      traceAxes(getRows(), getIndices(), getAxis(), getBatched()),
      [&](IndexingAxis axis) {
        return LoopAxis{{axis.rows, axis.indices},
                        {axis.table},
                        shapeOf(getRows())[axis.rows]};
      });
}

void ConcatOp::differentiate(Builder &b, Value cotangent, Cotangents &out) {
  int64_t start = 0;
  for (const Value input : getInputs()) {
    const int64_t length = shapeOf(input)[getAxis()];
    out.add(input,
            [&] { return b.slice(cotangent, getAxis(), start, length); });
    start += length;
  }
}

SmallVector<LoopAxis> ConcatOp::getLoopAxes() {
  return matchingAxes(*this, [&](int64_t axis) { return axis != getAxis(); });
}

std::optional<Numbers> ConcatOp::evaluate(ArrayRef<const Numbers *> operands) {
  const int64_t outer = productOf(getType().getShape().take_front(getAxis()));
  Numbers numbers;
  for (int64_t row = 0; row < outer; ++row) {
    for (const Numbers *operand : operands) {
      const size_t width = operand->size() / outer;
      llvm::append_range(numbers, ArrayRef(*operand).slice(row * width, width));
    }
  }
  return numbers;
}

bool ConcatOp::acceptsLayout(unsigned /*operand*/, const Layout &layout) {
  return layout.strides().has_value();
}

} // namespace memopt::graph
