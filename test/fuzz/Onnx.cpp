// Imports an ONNX model, and compiles some of those that import.

#include "Compiling.h"
#include "memopt/Driver/ModuleFile.h"

#include "onnx.pb.h"

using namespace memopt;
using namespace memopt::fuzz;

namespace {

using onnx::TensorProto;

/// Changes a model as a message, since changed bytes seldom reach a lowering.
class ModelMutator {
public:
  ModelMutator(onnx::ModelProto &model, unsigned seed)
      : model(model), graph(*model.mutable_graph()), dice(seed) {}

  void run() {
    for (int left = 1 + dice.below(3); left > 0; --left) {
      const int kind = dice.below(12);
      if (kind < 3)
        changeInput(pickOrAdd(*graph.mutable_input()));
      else if (kind == 3)
        bindInput();
      else if (kind == 4 && graph.initializer_size() > 0)
        changeTensor(dice.pick(*graph.mutable_initializer()));
      else if (kind == 5)
        pickOrAdd(*model.mutable_opset_import())
            .set_version(6 + dice.below(24));
      else
        changeNode(pickOrAdd(*graph.mutable_node()));
    }
  }

  /// Appends another model, whose first input is this one's first output.
  void append(const onnx::GraphProto &next) {
    if (graph.output().empty() || next.input().empty())
      return;
    const std::string joint = graph.output(0).name();
    const std::string suffix = concat("_", graph.node_size());
    const auto rename = [&](std::string &name) {
      if (!name.empty())
        name = name == next.input(0).name() ? joint : name + suffix;
    };
    onnx::GraphProto added = next;
    added.mutable_input()->DeleteSubrange(0, 1);
    for (onnx::NodeProto &node : *added.mutable_node()) {
      llvm::for_each(*node.mutable_input(), rename);
      llvm::for_each(*node.mutable_output(), rename);
    }
    for (auto *infos : {added.mutable_input(), added.mutable_output()})
      for (onnx::ValueInfoProto &info : *infos)
        rename(*info.mutable_name());
    for (TensorProto &tensor : *added.mutable_initializer())
      rename(*tensor.mutable_name());
    graph.clear_output();
    graph.MergeFrom(added);
  }

private:
  template <typename T>
  T &pickOrAdd(google::protobuf::RepeatedPtrField<T> &items) {
    return items.empty() ? *items.Add() : dice.pick(items);
  }

  int pickType() { return dice.below(18); }

  float real() {
    constexpr std::array kOdd = {0.5F, 1e-30F, 3e38F, NAN, INFINITY, -INFINITY};
    return dice.below(2) == 0 ? dice.pick(kOdd)
                              : static_cast<float>(dice.integer());
  }

  template <typename T>
  void changeList(google::protobuf::RepeatedField<T> &list, T value) {
    const int kind = dice.below(6);
    if (list.empty() || kind == 0)
      list.Add(value);
    else if (kind == 1)
      list.RemoveLast();
    else
      dice.pick(list) = value;
  }

  static auto &dimensionsOf(onnx::ValueInfoProto &info) {
    return *info.mutable_type()
                ->mutable_tensor_type()
                ->mutable_shape()
                ->mutable_dim();
  }

  void changeInput(onnx::ValueInfoProto &input) {
    auto &dimensions = dimensionsOf(input);
    const int kind = dice.below(8);
    const int64_t size = dice.integer();
    if (kind == 0) {
      input.mutable_type()->mutable_tensor_type()->set_elem_type(pickType());
    } else if (kind == 1 || dimensions.empty()) {
      dimensions.Add()->set_dim_value(size);
    } else if (kind == 2) {
      dimensions.RemoveLast();
    } else if (kind == 3) {
      dice.pick(dimensions).set_dim_value(size);
    } else {
      // The inputs still suit each other when a size changes in all of them.
      const int64_t old = dice.pick(dimensions).dim_value();
      for (onnx::ValueInfoProto &each : *graph.mutable_input())
        for (auto &dimension : dimensionsOf(each))
          if (dimension.dim_value() == old)
            dimension.set_dim_value(size);
    }
  }

  /// Makes an input a constant, so that what follows it folds.
  void bindInput() {
    if (graph.input().empty())
      return;
    onnx::ValueInfoProto &input = dice.pick(*graph.mutable_input());
    TensorProto &tensor = *graph.add_initializer();
    tensor.set_name(input.name());
    tensor.set_data_type(input.type().tensor_type().elem_type());
    int64_t count = 1;
    for (const auto &dimension : dimensionsOf(input)) {
      tensor.add_dims(std::clamp<int64_t>(dimension.dim_value(), 0, 16));
      count = std::min<int64_t>(count * *tensor.dims().rbegin(), 512);
    }
    for (; count > 0; --count) {
      if (tensor.data_type() == TensorProto::FLOAT)
        tensor.add_float_data(real());
      else if (tensor.data_type() == TensorProto::INT64)
        tensor.add_int64_data(dice.integer());
      else
        tensor.add_int32_data(dice.below(3));
    }
  }

  void moveOutside(TensorProto &tensor) {
    constexpr std::array kPlaces = {"model.onnx", "absent", ".", "../x", "/x"};
    tensor.set_data_location(TensorProto::EXTERNAL);
    const int kind = dice.below(3);
    auto &entry = *tensor.add_external_data();
    entry.set_key(std::array{"location", "offset", "length"}[kind]);
    entry.set_value(kind == 0 ? dice.pick(kPlaces) : concat(dice.integer()));
  }

  void changeTensor(TensorProto &tensor) {
    const auto overwrite = [&](auto value) {
      std::string &bytes = *tensor.mutable_raw_data();
      if (const size_t count = bytes.size() / sizeof(value); count > 0)
        std::memcpy(&bytes[dice.below(count) * sizeof(value)], &value,
                    sizeof(value));
    };
    const int kind = dice.below(12);
    if (kind == 0) {
      tensor.set_data_type(pickType());
    } else if (kind == 1) {
      changeList<int64_t>(*tensor.mutable_dims(), dice.integer());
    } else if (kind == 2) {
      moveOutside(tensor);
    } else if (kind == 3 || tensor.int64_data_size() > 0) {
      tensor.clear_raw_data();
      tensor.set_data_type(TensorProto::INT64);
      changeList<int64_t>(*tensor.mutable_int64_data(), dice.integer());
      tensor.clear_dims();
      tensor.add_dims(tensor.int64_data_size());
    } else if (tensor.data_type() == TensorProto::FLOAT) {
      overwrite(real());
    } else {
      overwrite(dice.integer());
    }
  }

  void changeAttribute(onnx::AttributeProto &attribute) {
    if (attribute.has_t()) {
      changeTensor(*attribute.mutable_t());
    } else if (attribute.has_g()) {
      changeNode(pickOrAdd(*attribute.mutable_g()->mutable_node()));
    } else if (attribute.has_s()) {
      std::string &text = *attribute.mutable_s();
      const size_t size = text.size();
      text.resize(size + 16);
      text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t *>(text.data()),
                                   size, text.size()));
    } else {
      attribute.set_i(dice.integer());
      attribute.set_f(real());
      changeList<int64_t>(*attribute.mutable_ints(), dice.integer());
      changeList(*attribute.mutable_floats(), real());
    }
  }

  std::string pickTensor() {
    onnx::NodeProto &node = pickOrAdd(*graph.mutable_node());
    return pickOrAdd(dice.below(2) == 0 ? *node.mutable_input()
                                        : *node.mutable_output());
  }

  void changeNode(onnx::NodeProto &node) {
    static const std::vector<std::string> ops = listSupportedOps();
    constexpr std::array kCommon = {
        "axis", "axes",     "pads",   "strides",    "group",    "dilations",
        "to",   "keepdims", "layout", "block_size", "ceil_mode"};
    const int kind = dice.below(12);
    if (kind == 0) {
      node.set_op_type(dice.pick(ops));
    } else if (kind == 1) {
      const std::string name = dice.below(4) == 0 ? "" : pickTensor();
      pickOrAdd(*node.mutable_input()) = name;
    } else if (kind == 2) {
      node.add_input(pickTensor());
    } else if (kind == 3) {
      auto &names =
          dice.below(2) == 0 ? *node.mutable_input() : *node.mutable_output();
      if (!names.empty() && dice.below(2) == 0)
        names.RemoveLast();
      else
        node.add_output(concat("extra", node.output_size()));
    } else if (kind == 4 || node.attribute().empty()) {
      onnx::AttributeProto &added = *node.add_attribute();
      added.set_name(dice.pick(kCommon));
      changeAttribute(added);
    } else {
      changeAttribute(dice.pick(*node.mutable_attribute()));
    }
  }

  onnx::ModelProto &model;
  onnx::GraphProto &graph;
  Dice dice;
};

bool parse(onnx::ModelProto &model, const uint8_t *data, size_t size) {
  return model.ParseFromArray(data, static_cast<int>(size));
}

} // namespace

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t maxSize,
                               unsigned seed) {
  onnx::ModelProto model;
  if (seed % 8 == 0 || !parse(model, data, size))
    return LLVMFuzzerMutate(data, size, maxSize);
  ModelMutator(model, seed).run();
  return copyOut(model.SerializeAsString(), data, maxSize);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t firstSize,
                                 const uint8_t *second, size_t secondSize,
                                 uint8_t *out, size_t maxSize, unsigned seed) {
  onnx::ModelProto model;
  onnx::ModelProto next;
  // libFuzzer asks as often as for a mutation, and most joints do not fit.
  if (seed % 4 != 0 || !parse(model, first, firstSize) ||
      !parse(next, second, secondSize))
    return 0;
  ModelMutator(model, seed).append(next.graph());
  return copyOut(model.SerializeAsString(), out, maxSize);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const std::string path = writeScratch("model.onnx", asText(data, size));
  QuietContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  if (!accepts(path, [&] { module = importOnnx(path, {}, context); }))
    return 0;
  // What imports must also be read back.
  tools::checkModule(*module);
  // Planning takes many times as long.
  if (size % 8 == 0)
    compile(*module, chooseOptions(size));
  return 0;
}
