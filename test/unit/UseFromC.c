/* Shows that the runtime's header is C, and that errors come back as values. */

#include "memopt/memopt.h"

/* NOLINTNEXTLINE(misc-use-internal-linkage): FormatTest.cpp calls it */
const char *openMissingProgram(void) {
  memopt_options options = MEMOPT_INIT(memopt_options);
  memopt_session *session = NULL;
  if (memopt_open("missing.mopt", &options, &session) != MEMOPT_FAILED)
    return "";
  return memopt_last_error();
}
