#include "core/Safetensors.h"

#include "format/Error.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

namespace memopt {

using Json = nlohmann::ordered_json;

SafetensorsFile::SafetensorsFile(const std::filesystem::path &path)
    : file(path) {
  int64_t headerSize = 0;
  constexpr int64_t kPrefix = sizeof(headerSize);
  if (file.text().size() <= kPrefix || file.text()[kPrefix] != '{')
    fail(path, " is not a safetensors file");
  std::memcpy(&headerSize, file.bytes().data(), kPrefix);
  file.range(kPrefix, headerSize, "the header");
  try {
    const auto header =
        nlohmann::json::parse(file.text().substr(kPrefix, headerSize));
    for (const auto &[name, fields] : header.items()) {
      if (name == "__metadata__") {
        notes = fields.is_null() ? Metadata() : fields.get<Metadata>();
        continue;
      }
      const auto typeName = fields.at("dtype").get<std::string>();
      const std::optional<DType> dtype = parseDType(typeName);
      if (!dtype)
        fail(path, ": '", name, "' has the unsupported type ", typeName);
      const auto shape = fields.at("shape").get<std::vector<int64_t>>();
      const auto [begin, end] =
          fields.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      const int64_t size = checkedProduct(countElements(shape), sizeOf(*dtype));
      if (begin < 0 || checkedSum(begin, size) != end)
        fail(path, " is corrupt: the offsets of '", name,
             "' do not match its shape ", describeShape(shape));
      stored[name] = {{name, *dtype, shape},
                      file.range(checkedSum(kPrefix + headerSize, begin), size,
                                 concat("'", name, "'"))};
    }
  } catch (const Json::exception &error) {
    fail(path, " has a corrupt header: ", error.what());
  }
}

const StoredTensor *SafetensorsFile::find(const std::string &name) const {
  const auto found = stored.find(name);
  return found == stored.end() ? nullptr : &found->second;
}

void writeSafetensorsHeader(AtomicFile &file,
                            const std::vector<TensorHeader> &tensors,
                            const Metadata &metadata) {
  Json header = {{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const TensorHeader &tensor : tensors) {
    const int64_t end =
        offset + countElements(tensor.shape) * sizeOf(tensor.dtype);
    header[tensor.name] = {{"dtype", nameOf(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize(ceilDiv(std::ssize(text), 8) * 8, ' ');
  const uint64_t size = text.size();
  file.write(&size, sizeof(size));
  file.write(text.data(), text.size());
}

std::vector<std::filesystem::path> listShards(std::filesystem::path path) {
  if (std::filesystem::is_directory(path)) {
    const auto index = path / "model.safetensors.index.json";
    path = std::filesystem::exists(index) ? index : path / "model.safetensors";
  }
  if (path.extension() != ".json")
    return {path};
  std::set<std::filesystem::path> shards;
  try {
    const auto index = nlohmann::json::parse(MappedFile(path).text());
    for (const auto &shard : index.at("weight_map")) {
      const std::filesystem::path name = shard.get<std::string>();
      if (name.is_absolute() || *name.lexically_normal().begin() == "..")
        fail(path, " names the shard ", name, ", which is outside its folder");
      shards.insert(path.parent_path() / name);
    }
  } catch (const Json::exception &error) {
    fail(path, " is not an index of safetensors shards: ", error.what());
  }
  return {shards.begin(), shards.end()};
}

} // namespace memopt
