// The table of lowerings, and the walk that applies it to a graph's nodes.

#include "Node.h"
#include "memopt/Import/Import.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace memopt::import {
namespace {

/// Exporters leave these where a model asks about a shape.
Value lowerIf(const Node &n) {
  const bool holds = n.scalarInput(0, 0) != 0;
  const onnx::AttributeProto *branch =
      n.attribute(holds ? "then_branch" : "else_branch");
  if (!branch || branch->g().output_size() != n.proto.output_size() ||
      n.proto.output().empty())
    fail("it needs two branches, each with as many outputs as itself");
  const SmallVector<Value> outputs = lowerSubgraph(n.scope, branch->g(), {});
  for (int index = 1; index < n.proto.output_size(); ++index)
    n.setOutput(index, outputs[index]);
  return outputs[0];
}

const Lowerings &allLowerings() {
  static const Lowerings lowerings = [] {
    Lowerings all = {{"If", lowerIf}};
    for (const auto add :
         {addActivationLowerings,   addAttentionLowerings,
          addConvolutionLowerings,  addEinsumLowerings,
          addElementwiseLowerings,  addGridSampleLowerings,
          addImageNormLowerings,    addIndexingLowerings,
          addLayerLowerings,        addLinearAttentionLowerings,
          addPoolLowerings,         addProductLowerings,
          addQuantizationLowerings, addRearrangementLowerings,
          addRecurrenceLowerings,   addReductionLowerings,
          addResizeLowerings,       addScatterLowerings,
          addShapeLowerings,        addSparseLowerings,
          addCtcLowerings,          addRandomLowerings,
          addTrainingLowerings})
      add(all);
    return all;
  }();
  return lowerings;
}

/// The module that a node came from, where the exporter recorded it as a Python
/// list of scopes whose last is the node itself; else the node's name.
std::string labelOf(const onnx::NodeProto &node) {
  SmallVector<StringRef> pieces;
  metadataOf(node, "pkg.torch.onnx.name_scopes").split(pieces, '\'');
  return pieces.size() >= 5 && !pieces.end()[-4].empty()
             ? pieces.end()[-4].str()
             : nameOf(node);
}

} // namespace

std::string qualifiedOpOf(const onnx::NodeProto &node) {
  const bool isStandard = node.domain().empty() || node.domain() == "ai.onnx";
  return (isStandard ? "" : node.domain() + ".") + node.op_type();
}

std::string nameOf(const onnx::NodeProto &node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0)
                                                       : node.name();
}

const Lowering *findLowering(const onnx::NodeProto &node) {
  const auto found = allLowerings().find(qualifiedOpOf(node));
  return found != allLowerings().end() ? &found->second : nullptr;
}

void lowerNodes(Scope &scope, const onnx::GraphProto &graph) {
  llvm::StringSet<> read;
  for (const onnx::NodeProto &proto : graph.node())
    read.insert_range(proto.input());
  for (const onnx::ValueInfoProto &output : graph.output())
    read.insert(output.name());

  for (const onnx::NodeProto &proto : graph.node()) {
    scope.b.location = NameLoc::get(scope.b.getStringAttr(labelOf(proto)));
    try {
      const Lowering *lowering = findLowering(proto);
      if (!lowering)
        fail("the op is not supported");
      scope.opLimits.startNode();
      const Node node(proto, scope);
      node.setOutput(0, (*lowering)(node));
      for (const std::string &output : proto.output())
        if (!output.empty() && !scope.values.contains(output) &&
            read.contains(output))
          fail("its optional output '", output, "' is not supported");
    } catch (const Error &error) {
      fail("node '", nameOf(proto), "' (", proto.op_type(),
           "): ", error.what());
    }
  }
}

SmallVector<Value> lowerSubgraph(Scope &scope, const onnx::GraphProto &graph,
                                 ArrayRef<Value> inputs) {
  if (graph.input_size() != std::ssize(inputs))
    fail("its graph '", graph.name(), "' must have ", inputs.size(), " inputs");
  // The graph's names may hide outer ones, but only while it lasts.
  llvm::StringMap<std::optional<Value>> outer;
  const auto hide = [&](StringRef name) {
    const auto found = scope.values.find(name);
    outer.try_emplace(name, found == scope.values.end()
                                ? std::nullopt
                                : std::optional(found->second));
  };
  for (const onnx::ValueInfoProto &input : graph.input())
    hide(input.name());
  for (const onnx::TensorProto &tensor : graph.initializer())
    hide(tensor.name());
  for (const onnx::NodeProto &node : graph.node())
    llvm::for_each(node.output(), hide);
  const Location location = scope.b.location;
  for (const auto [info, value] : llvm::zip(graph.input(), inputs))
    scope.values[info.name()] = value;
  for (const onnx::TensorProto &tensor : graph.initializer())
    scope.values[tensor.name()] =
        countElements(shapeOf(tensor)) == 0
            ? Value()
            : scope.b.constant(
                  scope.file.read(tensor), shapeOf(tensor),
                  toIrType(tensor.data_type(), scope.b.getContext()));
  lowerNodes(scope, graph);

  SmallVector<Value> outputs;
  for (const onnx::ValueInfoProto &output : graph.output()) {
    if (!scope.values.contains(output.name()))
      fail("no node of its graph makes the output '", output.name(), "'");
    outputs.push_back(scope.values[output.name()]);
  }
  for (const auto &[name, value] : outer)
    if (value)
      scope.values[name] = *value;
    else
      scope.values.erase(name);
  scope.b.location = location;
  return outputs;
}

} // namespace memopt::import

std::vector<std::string> memopt::listSupportedOps() {
  const auto names = llvm::make_first_range(import::allLowerings());
  return {names.begin(), names.end()};
}
