#include "OutputFolder.h"

#include "base/Error.h"

#include <algorithm>
#include <fcntl.h>
#include <fstream>
#include <sys/file.h>

namespace memopt::run {

void checkOutputFolder(const Options &options) {
  const bool hasCheckpoint = exists(options.out / memopt_checkpoint_file);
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
  if (options.merge && exists(options.out / "config.json"))
    fail(options.out, " already holds config.json; give another --out");
}

void refuseToRewind(const std::filesystem::path &folder,
                    int64_t checkpointSteps, int64_t totalSteps) {
  const std::filesystem::path metrics = folder / memopt_metrics_file;
  std::ifstream lines(metrics);
  const int64_t logged = std::count(std::istreambuf_iterator<char>(lines),
                                    std::istreambuf_iterator<char>(), '\n');
  // Later steps beside an older result are from a longer run that was killed.
  for (const char *result : {kWeights, kAdapter})
    if (logged > checkpointSteps && exists(folder / result) &&
        (logged >= totalSteps ||
         last_write_time(folder / result) > last_write_time(metrics)))
      fail("the run in ", folder, " is finished, at step ", logged,
           "; its checkpoint is of step ", checkpointSteps,
           ", so train on from its result, into another --out");
}

/// A file system without locks goes unguarded.
void lockOutputFolder(const std::filesystem::path &folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK)
    fail("another run is writing to ", folder, "; give another --out");
}

} // namespace memopt::run
