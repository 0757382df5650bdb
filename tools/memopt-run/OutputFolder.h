#ifndef MEMOPT_RUN_OUTPUTFOLDER_H
#define MEMOPT_RUN_OUTPUTFOLDER_H

#include "Options.h"

namespace memopt::run {

constexpr const char *kWeights = "model.safetensors";
constexpr const char *kAdapter = "adapter_model.safetensors";
constexpr const char *kPredictions = "predictions.safetensors";

/// Fails if the run would overwrite another or a model, or has none to resume.
void checkOutputFolder(const Options &options);
/// Fails if the folder's result has more steps than its checkpoint, from which
/// a run of `totalSteps` would replace it.
void refuseToRewind(const std::filesystem::path &folder,
                    int64_t checkpointSteps, int64_t totalSteps);
/// Fails if another process trains into the folder. The lock ends with this
/// one.
void lockOutputFolder(const std::filesystem::path &folder);

} // namespace memopt::run

#endif
