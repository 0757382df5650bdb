#ifndef MEMOPT_WEIGHTS_BITSANDBYTES_H
#define MEMOPT_WEIGHTS_BITSANDBYTES_H

#include "executor/Values.h"
#include "weights/Safetensors.h"

#include <optional>

namespace memopt {

/// Finds a tensor of a checkpoint by its name there, or gives null.
using TensorFinder = std::function<const StoredTensor *(const std::string &)>;

/// The values of `variable`, if bitsandbytes stored `weight` quantized.
std::optional<Values> readBitsandbytes(const StoredTensor &weight,
                                       const Variable &variable,
                                       const TensorFinder &find);

} // namespace memopt

#endif
