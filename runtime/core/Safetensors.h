#ifndef MEMOPT_CORE_SAFETENSORS_H
#define MEMOPT_CORE_SAFETENSORS_H

#include "format/DType.h"
#include "format/Files.h"

#include <map>
#include <string>
#include <vector>

namespace memopt {

using Metadata = std::map<std::string, std::string>;

struct TensorHeader {
  std::string name;
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
};

struct StoredTensor : TensorHeader {
  std::span<const std::byte> data;
};

/// A mapped safetensors file whose header has been checked.
class SafetensorsFile {
public:
  explicit SafetensorsFile(const std::filesystem::path &path);

  const std::map<std::string, StoredTensor> &tensors() const { return stored; }
  const StoredTensor *find(const std::string &name) const;
  const Metadata &metadata() const { return notes; }

private:
  MappedFile file;
  std::map<std::string, StoredTensor> stored;
  Metadata notes;
};

/// Writes the header of a safetensors file. The tensors' bytes must follow, in
/// the same order.
void writeSafetensorsHeader(AtomicFile &file,
                            const std::vector<TensorHeader> &tensors,
                            const Metadata &metadata);

/// The files that a safetensors file, an index of shards or a folder stands
/// for.
std::vector<std::filesystem::path> listShards(std::filesystem::path path);

} // namespace memopt

#endif
