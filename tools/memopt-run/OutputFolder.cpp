#include "OutputFolder.h"

#include "format/Error.h"

#include <fcntl.h>
#include <sys/file.h>

namespace memopt::run {

void checkOutputFolder(const Options &options) {
  const bool hasCheckpoint = exists(options.out / kCheckpoint);
  if (options.resume && !hasCheckpoint)
    fail(options.out, " has no checkpoint to resume from; --save-every writes "
                      "them");
  if (options.resume || options.predict || options.profile)
    return;
  if (hasCheckpoint || exists(options.out / kWeights) ||
      exists(options.out / kAdapter))
    fail(options.out, " already holds a run; give another --out",
         hasCheckpoint ? ", or continue it with --resume" : "");
  // Ours would hide these from transformers.
  for (const char *name : {"model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"})
    if (exists(options.out / name))
      fail(options.out, " already holds ", name, "; give another --out");
}

/// A file system without locks goes unguarded.
void lockOutputFolder(const std::filesystem::path &folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK)
    fail("another run is writing to ", folder, "; give another --out");
}

} // namespace memopt::run
