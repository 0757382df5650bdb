#include "weights/NamedWeights.h"

#include "base/Error.h"
#include "base/Json.h"
#include "base/Names.h"
#include "weights/Bitsandbytes.h"

#include <algorithm>

namespace memopt {

NamedWeights::NamedWeights(const std::filesystem::path &path,
                           const Program &program)
    : label(path) {
  if (path.extension() == ".map") {
    openMap(path);
  } else {
    files = openShards(path);
    for (const SafetensorsFile &file : files)
      for (const auto &[name, tensor] : file.tensors())
        tensors[plainName(name)] = &tensor;
  }
  for (const auto &variable : program.variables)
    if (const Match match = findLongest(variable->name);
        match.tensor && isParameter(*variable))
      mostVotes = std::max(mostVotes, ++votes[match.prefix]);
  for (const auto &variable : program.variables)
    if (isParameter(*variable) && !variable->aliases.empty())
      checkTie(*variable);
}

void NamedWeights::openMap(const std::filesystem::path &path) {
  const MappedFile text(path);
  std::map<std::string, std::map<std::string, std::string>> namesByFile;
  try {
    const nlohmann::json map = parseJson(text.text());
    map.at("name").get_to(label);
    map.at("files").get_to(namesByFile);
  } catch (const std::exception &error) {
    fail(path, " is not a map of weights: ", error.what());
  }
  for (const auto &[place, names] : namesByFile) {
    const SafetensorsFile &file =
        files.emplace_back(path.parent_path() / place);
    for (const auto &[name, stored] : names) {
      const StoredTensor *tensor = file.find(stored);
      if (!tensor)
        fail(path, " puts '", stored, "' in ", file.mapping().name(),
             ", which lacks it");
      renamed.emplace_back(*tensor).name = name;
      tensors[plainName(name)] = &renamed.back();
    }
  }
}

static bool haveEqualValues(const StoredTensor &one,
                            const StoredTensor &other) {
  // One may be a rounded copy of the other.
  const DType type = one.dtype == other.dtype ? one.dtype : DType::BF16;
  const Values others = viewValues(other.data, other.dtype);
  std::vector<std::byte> expected;
  bool areEqual = true;
  forEachPiece(viewValues(one.data, one.dtype), countElements(one.shape), type,
               [&](int64_t offset, std::span<const std::byte> piece) {
                 expected.resize(piece.size());
                 others.read(offset / sizeOf(type),
                             std::ssize(piece) / sizeOf(type), expected.data(),
                             type);
                 areEqual = areEqual && std::ranges::equal(piece, expected);
               });
  releasePages(one.data);
  releasePages(other.data);
  return areEqual;
}

void NamedWeights::checkTie(const Variable &variable) const {
  const StoredTensor *first = find(variable);
  for (const std::string &alias : variable.aliases) {
    const StoredTensor *other = find(alias);
    if (other && other != first && other->shape == first->shape &&
        isFloat(first->dtype) && isFloat(other->dtype) &&
        !haveEqualValues(*first, *other))
      fail(other->file->name(), ": '", first->name, "' and '", other->name,
           "' differ, and the model ties them; export it with them untied");
  }
}

const StoredTensor *NamedWeights::find(const Variable &variable) const {
  for (const std::string &name : namesOf(variable))
    if (const StoredTensor *tensor = find(name))
      return tensor;
  return nullptr;
}

const StoredTensor *NamedWeights::find(const std::string &name) const {
  const Match match = findLongest(name);
  // A prefix that few names need is a coincidence, such as a new head's `norm`
  // matching the backbone's.
  const auto found = votes.find(match.prefix);
  const bool isCommon = found != votes.end() && 2 * found->second > mostVotes;
  return match.prefix.empty() || isCommon ? match.tensor : nullptr;
}

/// A wrapper module adds a prefix to the model's names, and a base model lacks
/// one that its checkpoint has.
NamedWeights::Match
NamedWeights::findLongest(const std::string &variable) const {
  const std::string name = plainName(variable);
  for (size_t start = 0; start != std::string::npos;) {
    if (const auto found = tensors.find(name.substr(start));
        found != tensors.end())
      return {found->second, name.substr(0, start)};
    const size_t dot = name.find('.', start);
    start = dot == std::string::npos ? dot : dot + 1;
  }
  Match match;
  for (const auto &[stored, tensor] : tensors) {
    if (!endsWithPath(stored, name))
      continue;
    if (match.tensor)
      fail(tensor->file->name(), ": both '", match.tensor->name, "' and '",
           tensor->name, "' could be the weight '", variable, "'");
    match = {tensor, stored.substr(0, stored.size() - name.size())};
  }
  return match;
}

Values NamedWeights::read(const StoredTensor &tensor,
                          const Variable &variable) const {
  tensor.file->checkSize();
  const std::filesystem::path &path = tensor.file->name();
  std::optional<Values> values;
  try {
    values = readBitsandbytes(tensor, variable, [&](const std::string &name) {
      // Some of PEFT's names lose whatever follows them.
      const auto found = tensors.find(plainName(name));
      return found == tensors.end() || found->second == &tensor ? nullptr
                                                                : found->second;
    });
  } catch (const std::exception &error) {
    fail(path, ": ", error.what());
  }
  if (!values) {
    const DType needed =
        variable.encoding == Encoding::Plain ? variable.dtype : DType::F32;
    if (tensor.shape != modelShapeOf(variable))
      fail("'", tensor.name, "' of ", path, " has shape ",
           describeShape(tensor.shape), ", and the model needs ",
           describeShape(modelShapeOf(variable)));
    if (isFloat(tensor.dtype) != isFloat(needed))
      fail("'", tensor.name, "' of ", path, " has type ", nameOf(tensor.dtype),
           ", and the model needs ", nameOf(needed));
    values = viewValues(tensor.data, tensor.dtype);
  }
  values->mapped = {tensor.data};
  return *values;
}

} // namespace memopt
