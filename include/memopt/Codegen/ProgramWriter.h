#ifndef MEMOPT_CODEGEN_PROGRAMWRITER_H
#define MEMOPT_CODEGEN_PROGRAMWRITER_H

#include "format/Program.h"

#include "mlir/IR/BuiltinOps.h"

namespace memopt {

/// The program for a planned module whose plan has been verified. For a GPU it
/// holds CUDA source, and cubins if NVRTC is there. Throws Error.
Program buildProgram(mlir::ModuleOp planned);

} // namespace memopt

#endif
