#ifndef MEMOPT_BASE_DTYPE_H
#define MEMOPT_BASE_DTYPE_H

#include "DType_generated.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace memopt {

using format::DType;

int64_t sizeOf(DType type);
bool isFloat(DType type);
bool isUnsigned(DType type);

/// The name that safetensors gives a type.
std::string_view nameOf(DType type);
std::optional<DType> parseDType(std::string_view name);

/// Converts `count` elements that lie `stride` elements apart into a dense
/// array, rounding to nearest even. Neither pointer need be aligned.
void convert(const void *source, DType from, int64_t stride, void *destination,
             DType to, int64_t count);

} // namespace memopt

#endif
