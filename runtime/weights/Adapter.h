#ifndef MEMOPT_WEIGHTS_ADAPTER_H
#define MEMOPT_WEIGHTS_ADAPTER_H

// LoRA adapters in the folder that PEFT reads and writes.

#include "weights/Weights.h"

namespace memopt {

/// A factor, or another weight that PEFT has added to the model and that
/// trains.
bool isPartOfAdapter(const Program &program, const Variable &variable);

/// Of the adapted weight; 0 for that of a linear layer.
int64_t countExperts(const Program &program, const LowRank &layer);

/// The lengths that DoRA gives a layer's rows, or null for plain LoRA.
const Variable *findMagnitudes(const Program &program, const LowRank &layer);

bool holdsOnlyAnAdapter(const std::filesystem::path &folder);

/// Opens an adapter into `tensors`. Fails unless it has exactly the program's
/// layers, at their scales: PEFT would only warn, and compute something else.
void openAdapter(const std::filesystem::path &folder, const Program &program,
                 std::optional<NamedWeights> &tensors);

/// Saves the adapters, with all else that the base checkpoint cannot restore.
void saveAdapter(Backend &backend, const Program &program, WeightSource &source,
                 const std::filesystem::path &folder);

/// One of a variable's names as transformers knows it.
std::string nameInModel(const Program &program, const std::string &name);

/// PEFT keeps such an unused copy beside each module that it saves.
inline bool isSpareCopy(const Variable &variable) {
  return variable.name.find(".original_module.") != std::string::npos;
}

} // namespace memopt

#endif
