#include "weights/Adapter.h"

#include "base/Error.h"
#include "base/Json.h"
#include "base/Names.h"
#include "kernels/experts/Contract.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

namespace memopt {
namespace {

using Json = nlohmann::ordered_json;
using Names = std::set<std::string>;

constexpr const char *kConfig = "adapter_config.json";
constexpr const char *kTensors = "adapter_model.safetensors";

int64_t rankOf(const Program &program, const LowRank &layer) {
  return findVariable(program, layer.down)->shape[0] /
         std::max<int64_t>(countExperts(program, layer), 1);
}

/// What PEFT's config calls the layer: a module, or the weight of experts.
std::string targetOf(const Program &program, const LowRank &layer) {
  return countExperts(program, layer) > 0 ? nameInModel(program, layer.weight)
                                          : layer.path;
}

/// A scale that came through an f32 constant is whole only to that precision.
Json alphaOf(const Program &program, const LowRank &layer) {
  const double alpha =
      layer.scale * static_cast<double>(rankOf(program, layer));
  if (std::abs(alpha - std::round(alpha)) <= 2e-7 * alpha)
    return std::llround(alpha);
  return alpha;
}

/// std::regex recurses over its pattern, and by default backtracks without end.
bool matchesModule(const std::string &pattern, const std::string &path) {
  constexpr size_t kLongestPattern = 1000;
  if (pattern.size() > kLongestPattern)
    fail("a pattern is longer than ", kLongestPattern, " characters");
  return std::regex_match(
      path,
      std::regex("(.*\\.)?(" + pattern + ")",
                 std::regex::ECMAScript | std::regex_constants::__polynomial));
}

double readScale(const Json &config, const std::string &path, int64_t rank) {
  double alpha = config.at("lora_alpha");
  const Json patterns = config.value("alpha_pattern", Json::object());
  for (const auto &[pattern, value] : patterns.items()) {
    if (matchesModule(pattern, path)) {
      alpha = value;
      break;
    }
  }
  const auto size = static_cast<double>(rank);
  return alpha / (config.value("use_rslora", false) ? std::sqrt(size) : size);
}

void checkScales(const std::filesystem::path &file, const Program &program) {
  const MappedFile text(file);
  for (const auto &layer : program.model->adapters) {
    const int64_t rank = rankOf(program, *layer);
    double scale = 0;
    try {
      scale = readScale(parseOrderedJson(text.text()),
                        targetOf(program, *layer), rank);
    } catch (const std::exception &error) {
      fail(file, " is not the config of a LoRA adapter: ", error.what());
    }
    if (!(std::abs(scale - layer->scale) <= 1e-6 * std::abs(scale)))
      fail(file, " scales '", layer->path, "' by ", scale,
           ", and the program by ", layer->scale,
           "; compile with --lora-alpha=", scale * static_cast<double>(rank));
  }
}

/// Decides what an adapter's folder holds, and under which names.
class AdapterContents {
public:
  AdapterContents(const Program &program, const WeightSource &source)
      : program(program), model(*program.model) {
    for (const auto &layer : model.adapters)
      ++wrappers[plainName(layer->path)];
    for (const auto &entry : program.entries)
      hasExperts =
          hasExperts || std::ranges::count(launchesOf(*entry), kExpertMatmul,
                                           &Launch::kernel) > 0;
    for (const auto &variable : program.variables) {
      if (isStatistic(program, *variable))
        saved.push_back(variable.get());
      if (!isParameter(*variable) || isSpareCopy(*variable))
        continue;
      const bool isOwn = isPartOfAdapter(program, *variable);
      const bool isSaved =
          isOwn || variable->role == Role::Trained ||
          std::ranges::count(model.heads, variable->name) > 0 ||
          source.isBeyondCheckpoint(*variable);
      if (isSaved)
        saved.push_back(variable.get());
      if (!isOwn)
        noteOwners(*variable, isSaved && variable->aliases.empty());
    }
  }

  std::string keyOf(const Variable &variable) const {
    if (const LowRank *layer = findLowRank(program, variable))
      return concat(kPeftPrefix, layer->path,
                    layer->down == variable.name ? ".lora_A.weight"
                                                 : ".lora_B.weight");
    std::string name = nameInModel(program, variable.name);
    const auto owner = wrappers.find(ownerOf(name));
    if (owner != wrappers.end() && !isPartOfAdapter(program, variable))
      for (int64_t depth = 0; depth < owner->second; ++depth)
        name.insert(owner->first.size(), ".base_layer");
    return concat(kPeftPrefix, name);
  }

  Json buildConfig() const {
    const LowRank &first = *model.adapters[0];
    Json ranks = Json::object();
    Json alphas = Json::object();
    bool isTransposed = false;
    Names targets;
    Names parameters;
    for (const auto &layer : model.adapters) {
      const std::string target = targetOf(program, *layer);
      if (rankOf(program, *layer) != rankOf(program, first))
        ranks[target] = rankOf(program, *layer);
      if (alphaOf(program, *layer) != alphaOf(program, first))
        alphas[target] = alphaOf(program, *layer);
      if (countExperts(program, *layer) > 0) {
        parameters.insert(target);
        continue;
      }
      targets.insert(shorten(target));
      isTransposed =
          isTransposed || findVariable(program, layer->weight)->transposed;
    }
    const Names whole = findWholeModules();
    return {
        {"peft_type", "LORA"},
        {"task_type", nullptr},
        {"base_model_name_or_path",
         model.name.empty() ? Json() : Json(model.name)},
        {"inference_mode", true},
        {"r", rankOf(program, first)},
        {"lora_alpha", alphaOf(program, first)},
        // PEFT refuses to load adapters of experts beside any dropout.
        {"lora_dropout", parameters.empty() ? first.dropout : 0},
        {"use_dora", findMagnitudes(program, first) != nullptr},
        {"bias", "none"},
        {"fan_in_fan_out", isTransposed},
        {"target_modules", targets},
        {"target_parameters", parameters.empty() ? Json() : Json(parameters)},
        {"modules_to_save", whole.empty() ? Json() : Json(whole)},
        {"rank_pattern", ranks},
        {"alpha_pattern", alphas}};
  }

  std::vector<const Variable *> saved;

private:
  void noteOwners(const Variable &variable, bool isReplaceable) {
    for (const std::string &name : namesOf(variable)) {
      std::string owner = ownerOf(nameInModel(program, name));
      if (!isReplaceable || wrappers.contains(owner))
        partial.insert(owner);
      // Only a module without children is replaced whole.
      for (modules.insert(owner); !owner.empty(); modules.insert(owner)) {
        owner = ownerOf(owner);
        partial.insert(owner);
      }
    }
  }

  /// PEFT gives these a trained copy. It matches the end of a module's name,
  /// so `classifier` needs `pre_classifier` too. It loads the other tensors
  /// straight into the base model.
  Names findWholeModules() const {
    Names whole;
    for (const std::string &module : modules)
      if (std::ranges::none_of(partial, [&](const std::string &other) {
            return other.ends_with(module);
          }))
        whole.insert(module);
    return whole;
  }

  /// A layer's last name where all modules of that name are adapted, else its
  /// path. PEFT would take a name such as `up_proj` to mean experts too.
  std::string shorten(const std::string &path) const {
    const std::string last = path.substr(path.rfind('.') + 1);
    const bool isExact =
        !hasExperts &&
        last.find_first_not_of("0123456789") != std::string::npos &&
        std::ranges::all_of(modules, [&](const std::string &module) {
          return !endsWithPath(module, last) || wrappers.contains(module);
        });
    return isExact ? last : path;
  }

  const Program &program;
  const format::ModelT &model;
  /// By module, the number of its adapters.
  std::map<std::string, int64_t> wrappers;
  bool hasExperts = false;
  Names modules;
  /// The modules that the saved tensors do not replace.
  Names partial;
};

} // namespace

bool isPartOfAdapter(const Program &program, const Variable &variable) {
  const std::string name = plainName(variable.name);
  return findLowRank(program, variable) ||
         (variable.role == Role::Trained &&
          variable.name.find(kPeftPrefix) != std::string::npos &&
          (name.find(".lora_") != std::string::npos ||
           name.ends_with(".trainable_tokens_delta")));
}

int64_t countExperts(const Program &program, const LowRank &layer) {
  const Dimensions shape = modelShapeOf(*findVariable(program, layer.weight));
  return shape.size() == 3 ? shape[0] : 0;
}

const Variable *findMagnitudes(const Program &program, const LowRank &layer) {
  constexpr std::string_view kFactor = ".lora_A.";
  std::string name = layer.down;
  const size_t start = name.rfind(kFactor);
  if (start == std::string::npos)
    return nullptr;
  return findVariable(
      program, name.replace(start, kFactor.size(), ".lora_magnitude_vector."));
}

bool holdsOnlyAnAdapter(const std::filesystem::path &folder) {
  std::error_code ignored;
  const auto has = [&](const char *name) {
    return std::filesystem::exists(folder / name, ignored);
  };
  return !folder.empty() && has(kTensors) && !has("model.safetensors") &&
         !has("model.safetensors.index.json");
}

void openAdapter(const std::filesystem::path &folder, const Program &program,
                 std::optional<NamedWeights> &tensors) {
  if (!hasAdapters(program))
    fail(folder, " is an adapter, and the program has none; compile it with "
                 "--lora-rank");
  const NamedWeights &weights = tensors.emplace(folder / kTensors, program);
  std::set<const StoredTensor *> used;
  for (const auto &variable : program.variables) {
    const StoredTensor *tensor = weights.find(*variable);
    if (!tensor && isPartOfAdapter(program, *variable))
      fail(folder, " has no '", plainName(variable->name),
           "'; compile with the adapter's --lora-targets");
    if (tensor)
      weights.read(*tensor, *variable);
    used.insert(tensor);
    // PEFT saves a tied weight under each of its names.
    for (const std::string &name : namesOf(*variable))
      if (const auto found = weights.all().find(nameInModel(program, name));
          found != weights.all().end())
        used.insert(found->second);
  }
  for (const auto &[name, tensor] : weights.all())
    if (!used.contains(tensor))
      fail(folder, " has '", name,
           "', for which the program has no place; compile with the adapter's "
           "--lora-targets");
  checkScales(folder / kConfig, program);
}

void saveAdapter(Backend &backend, const Program &program, WeightSource &source,
                 const std::filesystem::path &folder) {
  if (!hasAdapters(program))
    fail("the program has no adapter to save; compile it with --lora-rank");
  const AdapterContents contents(program, source);
  std::vector<PendingTensor> tensors;
  for (const Variable *variable : contents.saved)
    tensors.emplace_back(exportParameter(backend, source, *variable))
        .header.name = contents.keyOf(*variable);
  if (backend.peers().rank() == 0) {
    std::filesystem::create_directories(folder);
    writeFile(folder / kConfig, contents.buildConfig().dump(2) + "\n");
  }
  saveTogether(backend.peers(), tensors, {{"format", "pt"}}, folder / kTensors);
}

std::string nameInModel(const Program &program, const std::string &name) {
  const size_t prefix = program.model && name.starts_with(program.model->prefix)
                            ? program.model->prefix.size()
                            : 0;
  return plainName(std::string_view(name).substr(prefix));
}

} // namespace memopt
