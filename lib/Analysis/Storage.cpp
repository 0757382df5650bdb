#include "memopt/Analysis/Storage.h"

#include "format/Program.h"

using namespace mlir;

namespace memopt {

using namespace graph;

int64_t alignSize(int64_t bytes) {
  return llvm::divideCeilSigned(bytes, kAlignment) * kAlignment;
}

int64_t countLaunches(Kernel kernel) {
  auto loop = dyn_cast<LoopOp>(*kernel);
  if (!loop)
    return 1;
  return loop.getSums() +
         loop.getCount() * llvm::range_size(loop.getOps<Kernel>());
}

double estimateSeconds(Kernel kernel, const Target &target) {
  if (auto loop = dyn_cast<LoopOp>(*kernel)) {
    double turn = 0;
    for (const Kernel inner : loop.getOps<Kernel>())
      turn += estimateSeconds(inner, target);
    return turn * static_cast<double>(loop.getCount());
  }
  int64_t written = 0;
  for (const Value result : kernel->getResults())
    written += bytesOf(typeOf(result));
  int64_t read = 0;
  for (const Value operand : kernel->getOperands())
    if (const Value root = sourceOf(operand); !root.getDefiningOp<IotaOp>())
      read += std::min(bytesOf(typeOf(operand)), bytesOf(typeOf(root)));
  const bool isHalf =
      kernel->getNumOperands() > 0 &&
      typeOf(kernel->getOperand(0)).getElementTypeBitWidth() == 16;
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

  std::optional<StorageModel> build(Block &block) {
    planning::Node inputs{.isPure = false};
    for (InputOp input : block.getOps<InputOp>())
      inputs.outputs.push_back(addTensor(input));
    addNode(inputs, nullptr);

    planning::Node outputs{.isPure = false};
    for (Operation &op : block) {
      if (!isReady(&op)) {
        op.emitOpError("is not ready to be planned; run the passes up to "
                       "memopt-fuse-regions first");
        return std::nullopt;
      }
      if (auto kernel = dyn_cast<Kernel>(op);
          kernel && failed(addKernel(kernel)))
        return std::nullopt;
      if (isa<OutputOp>(op))
        addInputs(&op, outputs);
    }
    addNode(outputs, nullptr);
    setDeadlines();
    return std::move(model);
  }

private:
  static bool isReady(Operation *op) {
    if (isa<AssignOp, OutputOp, NextOp>(op))
      return llvm::all_of(op->getOperands(), [](Value value) {
        return value.hasOneUse() && value.getDefiningOp<Kernel>();
      });
    if (isa<ViewLike>(op))
      return layoutOf(op->getResult(0)).root != op->getResult(0);
    auto kernel = dyn_cast<Kernel>(op);
    if (!kernel)
      return isa<InputOp, ReadOp, IotaOp, StreamOp>(op);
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

  LogicalResult addKernel(Kernel kernel) {
    planning::Node node{.workspace = alignSize(kernel.getWorkspaceBytes()),
                        .cost = estimateSeconds(kernel, target),
                        .isPure = !isa<LoopOp, EmitOp>(kernel),
                        .skipsUnreadOutputs = isa<FusedOp>(kernel),
                        .isFleeting = kernel.isFleeting()};
    if (auto loop = dyn_cast<LoopOp>(*kernel)) {
      const auto body = StorageModel::build(*loop.getBody(), target);
      if (!body)
        return failure();
      node.workspace =
          packCopies(findCopies(body->problem, inGivenOrder(body->problem)))
              .size;
    }
    addInputs(kernel, node);
    for (const Value result : kernel->getResults()) {
      if (AssignOp assignment = findAssignment(result)) {
        node.isPure = false;
        writers[assignment.getVariable()] =
            static_cast<int>(model.kernels.size());
      } else if (llvm::none_of(result.getUsers(), llvm::IsaPred<NextOp>)) {
        node.outputs.push_back(addTensor(result));
      }
    }
    for (const int output : node.outputs)
      for (const int input : node.inputs)
        if (canOverwrite(kernel, model.values[input], model.values[output]))
          node.overwrites.emplace_back(input, output);
    addNode(node, kernel);
    return success();
  }

  static bool canOverwrite(Kernel kernel, Value root, Value result) {
    return countOf(root) == countOf(result) &&
           bytesOf(typeOf(root)) == bytesOf(typeOf(result)) &&
           llvm::all_of(kernel->getOpOperands(), [&](OpOperand &operand) {
             return sourceOf(operand.get()) != root ||
                    (layoutOf(operand.get()).coversRoot() &&
                     kernel.mayOverwrite(operand.getOperandNumber(), result));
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

std::optional<StorageModel> StorageModel::build(Block &block,
                                                const Target &target) {
  return ModelBuilder(target).build(block);
}

} // namespace memopt
