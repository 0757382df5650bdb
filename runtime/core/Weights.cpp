#include "core/Weights.h"

#include "format/Error.h"
#include "format/Random.h"

#include <cmath>
#include <functional>
#include <list>

namespace memopt {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 20;

/// Fills a variable from `produce(first, count, destination)`.
void uploadPieces(
    Backend &backend, const Variable &variable,
    const std::function<void(int64_t, int64_t, std::byte *)> &produce) {
  const int64_t total = countElements(variable.shape);
  const int64_t width = sizeOf(variable.dtype);
  std::vector<std::byte> piece;
  for (int64_t first = 0; first < total; first += kPieceElements) {
    const int64_t count = std::min(kPieceElements, total - first);
    piece.resize(count * width);
    produce(first, count, piece.data());
    backend.write(backend.addressOf(variable) + first * width, piece);
  }
}

void fillVariable(Backend &backend, const Variable &variable, double value) {
  if (value == 0) {
    backend.fill(backend.addressOf(variable), bytesOf(variable), std::byte{0});
    return;
  }
  uploadPieces(backend, variable, [&](int64_t, int64_t count, std::byte *to) {
    convert(&value, DType::F64, 0, to, variable.dtype, count);
  });
}

/// The start that transformers gives a model: matrices with deviation 0.02,
/// biases at zero and the scales of norms at one.
void randomizeVariable(Backend &backend, const Variable &variable,
                       uint64_t key) {
  if (variable.shape.size() < 2) {
    const bool isShift = variable.name.find("bias") != std::string::npos ||
                         variable.name.ends_with("beta");
    fillVariable(backend, variable, isShift ? 0 : 1);
    return;
  }
  const float span = 0.02F * std::sqrt(12.0F);
  RandomDraws draw;
  std::vector<float> values;
  uploadPieces(
      backend, variable, [&](int64_t first, int64_t count, std::byte *to) {
        values.resize(count);
        for (int64_t i = 0; i < count; ++i) {
          const auto bits =
              static_cast<float>(draw(static_cast<int64_t>(key), first + i));
          values[i] = ((bits + 0.5F) / kRandomRange - 0.5F) * span;
        }
        convert(values.data(), DType::F32, 1, to, variable.dtype, count);
      });
}

/// The tensors of a checkpoint, found by names that may differ in a prefix.
class NamedWeights {
public:
  NamedWeights(const std::filesystem::path &path, const Program &program) {
    for (const auto &shard : listShards(path))
      for (const auto &[name, tensor] : files.emplace_back(shard).tensors())
        tensors[modernize(name)] = &tensor;
    for (const auto &variable : program.variables)
      if (const Match match = findLongest(variable->name);
          match.tensor && isParameter(*variable))
        mostVotes = std::max(mostVotes, ++votes[match.prefix]);
  }

  /// A prefix that few names need is a coincidence, such as a new head's `norm`
  /// matching the backbone's.
  const StoredTensor *find(const Variable &variable) const {
    const Match match = findLongest(variable.name);
    const auto found = votes.find(match.prefix);
    const bool isCommon = found != votes.end() && 2 * found->second > mostVotes;
    return match.prefix.empty() || isCommon ? match.tensor : nullptr;
  }

private:
  struct Match {
    const StoredTensor *tensor = nullptr;
    /// What one of the two names has in front of the other.
    std::string prefix;
  };

  /// A wrapper module adds a prefix to the model's names, and a base model
  /// lacks one that its checkpoint has.
  Match findLongest(const std::string &variable) const {
    const std::string name = modernize(variable);
    for (size_t start = 0; start != std::string::npos;) {
      if (const auto found = tensors.find(name.substr(start));
          found != tensors.end())
        return {found->second, name.substr(0, start)};
      const size_t dot = name.find('.', start);
      start = dot == std::string::npos ? dot : dot + 1;
    }
    Match match;
    for (const auto &[stored, tensor] : tensors) {
      if (!stored.ends_with("." + name))
        continue;
      if (match.tensor)
        fail("both '", match.tensor->name, "' and '", tensor->name,
             "' could be the weight '", variable, "'");
      match = {tensor, stored.substr(0, stored.size() - name.size())};
    }
    return match;
  }

  static std::string modernize(const std::string &name) {
    const std::string stem = name.substr(0, name.rfind('.') + 1);
    if (name.ends_with("LayerNorm.gamma"))
      return stem + "weight";
    return name.ends_with("LayerNorm.beta") ? stem + "bias" : name;
  }

  std::list<SafetensorsFile> files;
  std::map<std::string, const StoredTensor *> tensors;
  /// How many parameters match under each prefix.
  std::map<std::string, int64_t> votes;
  int64_t mostVotes = 0;
};

class WeightLoader {
public:
  WeightLoader(Backend &backend, const Program &program,
               const WeightOptions &options)
      : backend(backend), options(options) {
    if (!options.source.empty() && options.source != "random")
      named.emplace(options.source, program);
  }

  void load(const Variable &variable, uint64_t key) {
    if (const StoredTensor *tensor = named ? named->find(variable) : nullptr) {
      loadNamed(variable, *tensor);
    } else if (isParameter(variable) && options.source == "random") {
      randomizeVariable(backend, variable, key);
    } else if (isParameter(variable) && named) {
      loadMissing(variable, key);
    } else {
      loadImported(variable);
    }
  }

  std::vector<std::string> finish() const {
    if (named && matched == 0 && !missing.empty())
      fail("no tensor of \"", options.source,
           "\" matches a parameter of the model, such as '",
           missing.begin()->second.front(), "'");
    std::vector<std::string> warnings;
    for (const auto &[fate, names] : missing) {
      std::string text = concat("\"", options.source, "\" lacks ", names.size(),
                                " parameters, which ", fate, ":");
      for (const std::string &name : names)
        text += " " + name;
      warnings.push_back(text);
    }
    return warnings;
  }

private:
  void loadNamed(const Variable &variable, const StoredTensor &tensor) {
    if (tensor.shape != variable.shape)
      fail("'", tensor.name, "' of \"", options.source, "\" has shape ",
           describeShape(tensor.shape), ", and the model needs ",
           describeShape(variable.shape));
    if (isFloat(tensor.dtype) != isFloat(variable.dtype))
      fail("'", tensor.name, "' of \"", options.source, "\" has type ",
           nameOf(tensor.dtype), ", and the model needs ",
           nameOf(variable.dtype));
    uploadVariable(backend, variable, tensor.data, tensor.dtype);
    ++matched;
  }

  void loadMissing(const Variable &variable, uint64_t key) {
    if (findImported(variable)) {
      loadImported(variable);
      missing["keep the imported model's values"].push_back(variable.name);
    } else {
      randomizeVariable(backend, variable, key);
      missing["start from random values"].push_back(variable.name);
    }
  }

  std::optional<std::filesystem::path>
  findImported(const Variable &variable) const {
    if (!variable.source)
      return std::nullopt;
    const std::filesystem::path original = variable.source->file;
    for (const auto &path :
         {original, options.programFolder / original.filename()})
      if (std::filesystem::exists(path))
        return path;
    return std::nullopt;
  }

  void loadImported(const Variable &variable) {
    const auto path = findImported(variable);
    if (!path)
      fail("cannot find the values of '", variable.name, "'",
           variable.source ? " in \"" + variable.source->file + "\"" : "",
           "; put that file beside the program, or give --weights");
    const format::SourceT &source = *variable.source;
    const MappedFile file(*path);
    const int64_t size = countElements(variable.shape) * sizeOf(source.dtype);
    const auto data =
        file.range(source.offset, size, concat("'", variable.name, "'"));
    if (source.fingerprint != 0 && source.fingerprint != fingerprintOf(data))
      fail(*path, " has changed since the program was compiled: '",
           variable.name, "' differs; compile again, or give --weights");
    uploadVariable(backend, variable, data, source.dtype);
  }

  Backend &backend;
  const WeightOptions &options;
  std::optional<NamedWeights> named;
  int64_t matched = 0;
  std::map<std::string, std::vector<std::string>> missing;
};

} // namespace

bool isParameter(const Variable &variable) {
  return variable.role == Role::Trained || variable.role == Role::Frozen;
}

std::vector<std::string> initializeVariables(Backend &backend,
                                             const Program &program,
                                             const WeightOptions &options) {
  WeightLoader loader(backend, program, options);
  for (const auto &variable : program.variables) {
    // Keyed by name, so that a seed gives the same weights under every plan.
    uint64_t key = mixBits(options.seed);
    for (const char letter : variable->name)
      key = mixBits(key ^ static_cast<unsigned char>(letter));

    if (variable->role == Role::Constant)
      backend.write(backend.addressOf(*variable),
                    std::as_bytes(std::span(variable->data)));
    else if (isParameter(*variable) || variable->role == Role::Buffer)
      loader.load(*variable, key);
    else
      fillVariable(backend, *variable, variable->initial);
  }
  return loader.finish();
}

void uploadVariable(Backend &backend, const Variable &variable,
                    std::span<const std::byte> data, DType dtype) {
  uploadPieces(backend, variable,
               [&](int64_t first, int64_t count, std::byte *to) {
                 convert(data.data() + first * sizeOf(dtype), dtype, 1, to,
                         variable.dtype, count);
               });
}

void saveVariables(Backend &backend,
                   const std::vector<const Variable *> &variables,
                   const Metadata &metadata,
                   const std::filesystem::path &path) {
  std::vector<TensorHeader> headers;
  headers.reserve(variables.size());
  for (const Variable *variable : variables)
    headers.push_back({variable->name, variable->dtype, variable->shape});
  AtomicFile file(path);
  writeSafetensorsHeader(file, headers, metadata);
  std::vector<std::byte> piece;
  for (const Variable *variable : variables) {
    const int64_t size = bytesOf(*variable);
    for (int64_t done = 0; done < size; done += std::ssize(piece)) {
      piece.resize(std::min(size - done, 4 * kPieceElements));
      backend.read(backend.addressOf(*variable) + done, piece);
      file.write(piece.data(), piece.size());
    }
  }
  file.commit();
}

} // namespace memopt
