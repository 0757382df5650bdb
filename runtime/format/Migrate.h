#ifndef MEMOPT_FORMAT_MIGRATE_H
#define MEMOPT_FORMAT_MIGRATE_H

// All that knows of earlier versions of a program.

#include "format/Program.h"

namespace memopt {

/// Brings a program that is not yet verified to the current version.
void migrateProgram(Program &program);

/// The same for one launch of version 1, which a planned module may hold.
void migrateLaunch(Launch &launch);

} // namespace memopt

#endif
