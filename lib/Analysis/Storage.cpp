#include "memopt/Analysis/Storage.h"

#include "format/Program.h"

using namespace mlir;

namespace memopt {

using namespace graph;

int64_t alignSize(int64_t bytes) {
  return llvm::divideCeilSigned(bytes, kAlignment) * kAlignment;
}

double estimateSeconds(Kernel kernel, const Target &target) {
  int64_t written = 0;
  for (const Value result : kernel->getResults())
    written += bytesOf(typeOf(result));
  int64_t read = 0;
  for (const Value operand : kernel->getOperands())
    if (const Value root = sourceOf(operand); !root.getDefiningOp<IotaOp>())
      read += std::min(bytesOf(typeOf(operand)), bytesOf(typeOf(root)));
  const bool isHalf =
      typeOf(kernel->getResult(0)).getElementTypeBitWidth() == 16;
  return target.launchSeconds +
         std::max(static_cast<double>(read + written) / target.bandwidth,
                  kernel.getFlops() /
                      (isHalf ? target.halfFlops : target.singleFlops));
}

PersistentRegion::PersistentRegion(ModuleOp module) {
  for (const bool control : {true, false}) {
    for (VariableOp variable : module.getOps<VariableOp>()) {
      if ((variable.getRole() == VariableRole::Control) != control)
        continue;
      offsets.emplace_back(variable, size);
      size += alignSize(bytesOf(variable.getType()));
    }
  }
}

AssignOp findAssignment(Value value) {
  return value.hasOneUse() ? dyn_cast<AssignOp>(*value.user_begin()) : nullptr;
}

namespace {

class ModelBuilder {
public:
  explicit ModelBuilder(const Target &target) : target(target) {}

  std::optional<StorageModel> build(EntryOp entry) {
    planning::Node inputs{.isPure = false};
    for (InputOp input : entry.getOps<InputOp>())
      inputs.outputs.push_back(addTensor(input));
    addNode(inputs, nullptr);

    planning::Node outputs{.isPure = false};
    for (Operation &op : *entry.getBody()) {
      if (!isReady(&op)) {
        op.emitOpError("is not ready to be planned; run the passes up to "
                       "memopt-fuse-regions first");
        return std::nullopt;
      }
      if (auto kernel = dyn_cast<Kernel>(op))
        addKernel(kernel);
      else if (isa<OutputOp>(op))
        addInputs(&op, outputs);
    }
    addNode(outputs, nullptr);
    setDeadlines();
    return std::move(model);
  }

private:
  static bool isReady(Operation *op) {
    if (isa<AssignOp, OutputOp>(op))
      return op->getOperand(0).hasOneUse() &&
             op->getOperand(0).getDefiningOp<Kernel>();
    if (isa<ViewLike>(op))
      return layoutOf(op->getResult(0)).root != op->getResult(0);
    auto kernel = dyn_cast<Kernel>(op);
    if (!kernel)
      return isa<InputOp, ReadOp, IotaOp>(op);
    return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
      return kernel.acceptsLayout(operand.getOperandNumber(),
                                  layoutOf(operand.get()));
    });
  }

  int addTensor(Value value) {
    model.values.push_back(value);
    model.problem.sizes.push_back(alignSize(bytesOf(typeOf(value))));
    return tensors[value] = static_cast<int>(model.values.size()) - 1;
  }

  void addNode(const planning::Node &node, Kernel kernel) {
    model.problem.nodes.push_back(node);
    model.kernels.push_back(kernel);
  }

  void addInputs(Operation *op, planning::Node &node) const {
    for (const Value operand : op->getOperands())
      if (const auto found = tensors.find(sourceOf(operand));
          found != tensors.end() &&
          !llvm::is_contained(node.inputs, found->second))
        node.inputs.push_back(found->second);
  }

  void addKernel(Kernel kernel) {
    planning::Node node{.workspace = alignSize(kernel.getWorkspaceBytes()),
                        .cost = estimateSeconds(kernel, target)};
    addInputs(kernel, node);
    for (const Value result : kernel->getResults()) {
      if (AssignOp assignment = findAssignment(result)) {
        node.isPure = false;
        writers[assignment.getVariable()] =
            static_cast<int>(model.kernels.size());
      } else {
        node.outputs.push_back(addTensor(result));
      }
    }
    if (auto fused = dyn_cast<FusedOp>(*kernel)) {
      node.skipsUnreadOutputs = true;
      for (const int output : node.outputs)
        for (const int input : node.inputs)
          if (canOverwrite(fused, model.values[input], model.values[output]))
            node.overwrites.emplace_back(input, output);
    }
    addNode(node, kernel);
  }

  /// Holds when each element of the result lands on the one just read for it.
  static bool canOverwrite(FusedOp fused, Value root, Value result) {
    return fused.isPerElement(result) && countOf(root) == countOf(result) &&
           bytesOf(typeOf(root)) == bytesOf(typeOf(result)) &&
           llvm::all_of(fused.getInputs(), [&](Value operand) {
             return sourceOf(operand) != root || layoutOf(operand).coversRoot();
           });
  }

  void setDeadlines() {
    for (auto [node, kernel] : llvm::zip(model.problem.nodes, model.kernels)) {
      for (const Value operand :
           kernel ? ValueRange(kernel->getOperands()) : ValueRange()) {
        auto read = sourceOf(operand).getDefiningOp<ReadOp>();
        const auto writer =
            read ? writers.find(read.getVariable()) : writers.end();
        if (writer != writers.end() && (node.deadline == planning::kNone ||
                                        writer->second < node.deadline))
          node.deadline = writer->second;
      }
    }
  }

  const Target &target;
  StorageModel model;
  DenseMap<Value, int> tensors;
  /// The node that overwrites each variable.
  DenseMap<StringRef, int> writers;
};

} // namespace

std::optional<StorageModel> StorageModel::build(EntryOp entry,
                                                const Target &target) {
  return ModelBuilder(target).build(entry);
}

} // namespace memopt
