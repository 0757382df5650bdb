#ifndef MEMOPT_IMPORT_ONNX_MODELFILE_H
#define MEMOPT_IMPORT_ONNX_MODELFILE_H

#include "base/Files.h"
#include "memopt/Dialect/Graph/Interfaces.h"

#include "onnx.pb.h"

namespace memopt::import {

/// Where a tensor's bytes lie, dense and little-endian.
struct Placement {
  std::filesystem::path file;
  int64_t offset = 0;
  /// 0 where the file is absent.
  int64_t fingerprint = 0;
};

/// An ONNX file, parsed without the bytes of its initializers.
class ModelFile {
public:
  explicit ModelFile(const std::filesystem::path &path);

  const onnx::ModelProto &model() const { return proto; }
  const onnx::GraphProto &graph() const { return proto.graph(); }
  int64_t opset() const;

  /// Nothing for a tensor whose values are in the message itself.
  std::optional<Placement> locate(const onnx::TensorProto &tensor) const;

  /// Whether the values can be read, which they cannot if their file is absent.
  bool isReadable(const onnx::TensorProto &tensor) const;
  graph::Numbers read(const onnx::TensorProto &tensor) const;

private:
  void parseGraph(std::string_view bytes);
  void parseInitializer(std::string_view bytes);

  MappedFile file;
  std::filesystem::path path;
  onnx::ModelProto proto;
  std::map<const onnx::TensorProto *, int64_t> embeddedOffsets;
};

/// Fails for a type that memopt cannot store.
DType toDType(int64_t onnxType);

/// The type in the IR, where every float is f32 until precisions are assigned.
mlir::Type toIrType(int64_t onnxType, mlir::MLIRContext *context);

inline Shape shapeOf(const onnx::TensorProto &tensor) {
  return {tensor.dims().begin(), tensor.dims().end()};
}

template <typename Message>
llvm::StringRef metadataOf(const Message &message, llvm::StringRef key) {
  for (const auto &entry : message.metadata_props())
    if (entry.key() == key)
      return entry.value();
  return {};
}

} // namespace memopt::import

#endif
