#ifndef MEMOPT_WEIGHTS_PIECES_H
#define MEMOPT_WEIGHTS_PIECES_H

// Joins matrices that were quantized apart, without changing a value.

#include "executor/Values.h"

namespace memopt {

/// Whether the layout can hold the codes and scales that the values have.
bool canKeepCodes(const QuantizedLayout &layout, const Values &values);
/// Needs `canKeepCodes`.
Quantized joinCodes(const QuantizedLayout &layout, const Values &values);

/// Fills the tables of columns' groups as if there were none.
void writePlainOrder(Quantized &matrix);

} // namespace memopt

#endif
