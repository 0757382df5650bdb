#ifndef MEMOPT_WEIGHTS_SAFETENSORS_H
#define MEMOPT_WEIGHTS_SAFETENSORS_H

#include "base/Checksum.h"
#include "base/DType.h"
#include "base/Files.h"

#include <list>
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
  std::string_view typeName() const {
    return smallFloat.empty() ? nameOf(dtype) : smallFloat;
  }

  const MappedFile *file = nullptr;
  std::span<const std::byte> data;
  /// The name of an 8-bit float type, whose `dtype` is U8.
  std::string_view smallFloat;
};

enum class SmallFloats : uint8_t { Refused, Taken };

/// A mapped safetensors file whose header has been checked.
class SafetensorsFile {
public:
  explicit SafetensorsFile(const std::filesystem::path &path,
                           SmallFloats smallFloats = SmallFloats::Refused);

  const std::map<std::string, StoredTensor> &tensors() const { return stored; }
  const StoredTensor *find(const std::string &name) const;
  const Metadata &metadata() const { return notes; }
  const MappedFile &mapping() const { return file; }

private:
  MappedFile file;
  std::map<std::string, StoredTensor> stored;
  Metadata notes;
};

/// A checksum of what a safetensors file says, whatever the order and layout in
/// which a library wrote it. docs/formats.md defines it.
class ContentSum {
public:
  /// Its place in the metadata, which it leaves out.
  static constexpr const char *kKey = "checksum";

  explicit ContentSum(const Metadata &metadata);
  explicit ContentSum(const SafetensorsFile &file);

  void startTensor(const TensorHeader &header);
  void add(std::span<const std::byte> piece) { current.add(piece); }
  /// Always of the same length.
  std::string text() const;

private:
  uint64_t earlier = 0;
  Checksum current;
};

/// The start of a safetensors file. The tensors' bytes must follow, in the same
/// order.
std::string makeSafetensorsHeader(const std::vector<TensorHeader> &tensors,
                                  const Metadata &metadata);

/// The files of weights that a safetensors file, an index of shards or a folder
/// stands for.
std::list<SafetensorsFile> openShards(std::filesystem::path path);

} // namespace memopt

#endif
