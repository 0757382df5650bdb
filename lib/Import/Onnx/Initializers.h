#ifndef MEMOPT_IMPORT_ONNX_INITIALIZERS_H
#define MEMOPT_IMPORT_ONNX_INITIALIZERS_H

#include "Node.h"

namespace memopt::import {

/// Makes each initializer a variable or a constant, and decides which are
/// trained. Returns the names of weights that an exporter's optimizer rewrote.
std::vector<std::string> importInitializers(Scope &scope);

} // namespace memopt::import

#endif
