#ifndef MEMOPT_KERNELS_CONTRACT_H
#define MEMOPT_KERNELS_CONTRACT_H

// The operands of the kernels that need more than a glance, decoded and checked
// once for both back ends and the code generator.

#include "format/Program.h"

namespace memopt {

/// Fails, naming the kernel, unless the launch has the form that it needs.
void requireForm(const Launch &launch, bool holds);

/// `batch` products of [rows, depth] by [depth, columns], plus an optional bias
/// per column or addend per element, of the result's type.
struct MatmulForm {
  explicit MatmulForm(const Launch &launch);

  struct Strides {
    int64_t batch = 0;
    int64_t row = 0;
    int64_t column = 0;
  };

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Strides lhs;
  Strides rhs;
  bool hasBias = false;
  /// The result may take its place.
  bool hasAddend = false;
  /// Of the factors. The result has the same type, or f32.
  DType dtype = DType::F32;
  DType resultType = DType::F32;
};

/// A gather or its gradient: a table of [outer, entries, inner] and rows of
/// [outer, indices, inner].
struct IndexingForm {
  IndexingForm(const Launch &launch, const View &table, const View &rows);

  int64_t outer = 1;
  int64_t entries = 0;
  int64_t indices = 0;
  int64_t inner = 1;
};

/// A scalar body run over `rows` x `columns` elements in row-major order.
struct FusedForm {
  explicit FusedForm(const Launch &launch);

  enum class Level : uint8_t {
    /// One value per row.
    Row,
    /// One value per element.
    Element,
    /// One sum per column and part.
    Column,
  };

  /// Whether an input or output has one value per element, not one per row.
  bool isPerElement(const View &view) const;

  int64_t rows = 0;
  int64_t columns = 0;
  /// A column has this many partial sums. On the CPU each is of a run of
  /// `rowsPerPart` rows.
  int64_t parts = 0;
  int64_t rowsPerPart = 0;
  std::vector<Level> levels;
  bool reducesRows = false;
  bool sumsColumns = false;
};

inline bool isRowReduction(const format::ScalarOpT &op) {
  return op.name.starts_with("row_");
}

} // namespace memopt

#endif
