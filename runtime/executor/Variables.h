#ifndef MEMOPT_EXECUTOR_VARIABLES_H
#define MEMOPT_EXECUTOR_VARIABLES_H

// Moves a variable between the host and a device, in pieces.

#include "executor/Backend.h"
#include "executor/Values.h"

namespace memopt {

/// Takes what this rank stores of the values, which for a quantized variable
/// are its bytes.
void uploadVariable(Backend &backend, const Variable &variable,
                    const Values &values);
/// Every rank must call this. Only rank 0 may read the values, on one thread.
Values downloadVariable(Backend &backend, const Variable &variable);

} // namespace memopt

#endif
