#include "WireFormat.h"

#include "base/Error.h"
#include "memopt/Support/Limits.h"

#include "onnx.pb.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

namespace memopt::import {
namespace {

using Wire = google::protobuf::internal::WireFormatLite;

struct Field {
  /// 0 unless the field is length-delimited.
  int number = 0;
  std::string_view contents;
  std::string_view withTag;
};

void forEachField(std::string_view bytes,
                  llvm::function_ref<void(const Field &)> visit) {
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t *>(bytes.data()),
      static_cast<int>(bytes.size()));
  for (size_t start = 0; start < bytes.size();) {
    const uint32_t tag = stream.ReadTag();
    const bool isDelimited =
        Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    int size = 0;
    if (Wire::GetTagFieldNumber(tag) == 0 ||
        !(isDelimited ? stream.ReadVarintSizeAsInt(&size) && stream.Skip(size)
                      : Wire::SkipField(&stream, tag)))
      throw Corrupt();
    const size_t end = stream.CurrentPosition();
    visit({isDelimited ? Wire::GetTagFieldNumber(tag) : 0,
           bytes.substr(end - size, size), bytes.substr(start, end - start)});
    start = end;
  }
}

class Census {
public:
  void addGraph(std::string_view graph, int64_t depth) {
    if (depth > limits::kSubgraphDepth)
      fail("its subgraphs nest deeper than the limit of ",
           limits::kSubgraphDepth);
    forEachField(graph, [&](const Field &field) {
      if (field.number == onnx::GraphProto::kNodeFieldNumber)
        addNode(field.contents, depth);
      else
        addDeclaration();
    });
  }

private:
  void addNode(std::string_view node, int64_t depth) {
    if (++nodes > limits::kNodes)
      fail("it has more nodes than the limit of ", limits::kNodes);
    forEachField(node, [&](const Field &field) {
      if (field.number == onnx::NodeProto::kAttributeFieldNumber)
        addAttribute(field.contents, depth);
    });
  }

  void addAttribute(std::string_view attribute, int64_t depth) {
    using onnx::AttributeProto;
    addDeclaration();
    forEachField(attribute, [&](const Field &field) {
      if (field.number == AttributeProto::kGFieldNumber ||
          field.number == AttributeProto::kGraphsFieldNumber) {
        addDeclaration();
        addGraph(field.contents, depth + 1);
      } else if (field.number == AttributeProto::kTensorsFieldNumber) {
        addDeclaration();
      }
    });
  }

  void addDeclaration() {
    if (++declarations > limits::kDeclarations)
      fail("it has more attributes and tensors than the limit of ",
           limits::kDeclarations);
  }

  int64_t nodes = 0;
  int64_t declarations = 0;
};

} // namespace

void mergeExcept(std::string_view bytes, google::protobuf::MessageLite &message,
                 llvm::function_ref<bool(int, std::string_view)> take) {
  std::string kept;
  forEachField(bytes, [&](const Field &field) {
    if (!take(field.number, field.contents))
      kept += field.withTag;
  });
  if (!message.MergeFromString(kept))
    throw Corrupt();
}

void checkCounts(std::string_view model) {
  Census census;
  forEachField(model, [&](const Field &field) {
    if (field.number == onnx::ModelProto::kGraphFieldNumber)
      census.addGraph(field.contents, 0);
  });
}

} // namespace memopt::import
