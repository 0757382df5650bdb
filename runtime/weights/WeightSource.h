#ifndef MEMOPT_WEIGHTS_WEIGHTSOURCE_H
#define MEMOPT_WEIGHTS_WEIGHTSOURCE_H

#include "weights/NamedWeights.h"

#include <optional>

namespace memopt {

struct WeightOptions {
  /// A safetensors file, index or folder; "random"; or empty for the place
  /// where the imported model had them.
  std::string source;
  /// A PEFT adapter's folder, whose tensors go before those of `source`.
  std::string adapter;
  /// Searched when the imported model is no longer where it was.
  std::filesystem::path programFolder;
  uint64_t seed = 0;
};

/// Where the first value of each parameter and buffer comes from. Its files
/// stay mapped, so a value can be read again after they were moved or replaced.
class WeightSource {
public:
  WeightSource(const Program &program, WeightOptions options);

  Values read(const Variable &variable);
  bool hasAdapter() const { return adapter.has_value(); }
  /// Whether the checkpoint given as `source` cannot restore a parameter, since
  /// it lacks it or the adapter replaced it.
  bool isBeyondCheckpoint(const Variable &variable) const;
  /// Whether nothing that was given, nor the imported model, has a parameter.
  bool isLost(const Variable &variable) const;
  /// What the user should know of the values that were read.
  std::vector<std::string> takeWarnings();

private:
  Values readNamed(const StoredTensor &tensor, const Variable &variable);
  Values readImported(const Variable &variable);
  Values makeRandom(const Variable &variable) const;
  std::optional<std::filesystem::path>
  findImported(const Variable &variable) const;

  const Program &program;
  WeightOptions options;
  std::optional<NamedWeights> named;
  std::optional<NamedWeights> adapter;
  std::map<std::string, MappedFile> imported;
  /// The names of parameters, by what became of them.
  std::map<std::string, std::vector<std::string>> missing;
  int64_t recoded = 0;
};

} // namespace memopt

#endif
