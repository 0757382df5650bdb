#ifndef MEMOPT_IMPORT_ONNX_WIREFORMAT_H
#define MEMOPT_IMPORT_ONNX_WIREFORMAT_H

// A model's bytes before they are parsed. The protobuf library cannot say where
// in the file a field lay, would copy every weight, and has no limit on counts.

#include "llvm/ADT/STLFunctionalExtras.h"

#include <google/protobuf/message_lite.h>

namespace memopt::import {

struct Corrupt : std::exception {};

/// Merges a message's fields into `message`, except the length-delimited ones
/// that `take` accepts. Throws Corrupt.
void mergeExcept(std::string_view bytes, google::protobuf::MessageLite &message,
                 llvm::function_ref<bool(int, std::string_view)> take);

/// Throws Error if a model has too many parts or nests too deep, since two
/// bytes can make a message of hundreds.
void checkCounts(std::string_view model);

} // namespace memopt::import

#endif
