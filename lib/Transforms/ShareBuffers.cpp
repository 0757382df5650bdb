#include "memopt/Transforms/Passes.h"

#include "memopt/Analysis/Storage.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SHAREBUFFERS
#include "memopt/Transforms/Passes.h.inc"

namespace {

namespace categories = exec::categories;

planning::Packing placeApart(ArrayRef<planning::Copy> copies) {
  planning::Packing packing;
  for (const planning::Copy &copy : copies)
    packing.offsets.push_back(
        std::exchange(packing.size, packing.size + copy.size));
  return packing;
}

bool feedsNorm(Value value) {
  return llvm::any_of(value.getUsers(), [](Operation *user) {
    return isa<graph::SquaredNormOp>(user) ||
           (isa<graph::ViewLike>(user) && feedsNorm(user->getResult(0)));
  });
}

StringRef categoryOf(Value value) {
  const auto operands = value.getDefiningOp()->getOperands();
  const auto isVariable = [](Value operand) {
    return graph::sourceOf(operand).getDefiningOp<graph::ReadOp>() != nullptr;
  };
  if (feedsNorm(value))
    return categories::kGradients;
  // Such as a weight rounded to 16 bits.
  return !operands.empty() && llvm::all_of(operands, isVariable)
             ? categories::kWeights
             : categories::kActivations;
}

/// Turns a Graph entry into an Exec entry, given where its values go.
class EntryLowering {
public:
  EntryLowering(graph::EntryOp entry, const PersistentRegion &persistent,
                const Target &target)
      : entry(entry), target(target), b(entry) {
    for (auto [variable, offset] : persistent.offsets)
      variables[variable.getSymName()] = {variable, offset};
  }

  void place(const StorageModel &model, ArrayRef<planning::Copy> copies,
             ArrayRef<int64_t> offsets, int64_t base) {
    for (const auto [copy, offset] : llvm::zip(copies, offsets)) {
      if (copy.tensor == planning::kNone)
        workspaces[model.kernels[copy.written]] = base + offset;
      else
        places[model.values[copy.tensor]] = base + offset;
    }
  }

  void run() {
    auto lowered = exec::EntryOp::create(b, entry.getLoc(), entry.getSymName());
    b.setInsertionPointToEnd(&lowered.getContents().emplaceBlock());
    for (graph::InputOp input : entry.getOps<graph::InputOp>())
      exec::InputOp::create(b, input.getLoc(), input.getNameAttr(),
                            viewOf(input, false), input.getLimitAttr(),
                            input.getIgnoredAttr());
    for (const graph::Kernel kernel : entry.getOps<graph::Kernel>())
      launch(kernel);
    for (graph::OutputOp output : entry.getOps<graph::OutputOp>())
      exec::OutputOp::create(b, output.getLoc(), output.getName(),
                             viewOf(output.getValue(), false));
    entry.erase();
  }

private:
  Value makeBuffer(Location location, StringRef category, int64_t offset,
                   int64_t size, FlatSymbolRefAttr variable = nullptr) {
    return exec::BufferOp::create(b, location,
                                  MemRefType::get(size, b.getI8Type()),
                                  category, offset, variable);
  }

  /// Null for the index sequence.
  Value bufferOf(Value root) {
    if (const Value known = buffers.lookup(root);
        known || root.getDefiningOp<graph::IotaOp>())
      return known;
    FlatSymbolRefAttr name;
    if (auto read = root.getDefiningOp<graph::ReadOp>())
      name = read.getVariableAttr();
    else if (graph::AssignOp assignment = findAssignment(root))
      name = assignment.getVariableAttr();
    const int64_t size = bytesOf(typeOf(root));
    if (!name)
      return buffers[root] = makeBuffer(root.getLoc(), categoryOf(root),
                                        places.lookup(root), size);
    const auto [variable, offset] = variables.lookup(name.getValue());
    return buffers[root] = makeBuffer(root.getLoc(), exec::categoryOf(variable),
                                      offset, size, name);
  }

  /// A fused kernel goes by position, so its axes are just the layout's
  /// factors.
  Value viewOf(Value value, bool byPosition) {
    const graph::Layout layout = graph::layoutOf(value);
    Shape shape(shapeOf(value));
    Shape strides = layout.strides().value_or(Shape());
    if (byPosition) {
      shape.clear();
      strides.clear();
      for (const graph::Factor &factor : layout.flatten()) {
        shape.push_back(factor.size);
        strides.push_back(factor.stride);
      }
    }
    const Value buffer = bufferOf(layout.root);
    const auto type = MemRefType::get(
        shape, elementOf(value),
        StridedLayoutAttr::get(b.getContext(), layout.offset, strides));
    return exec::ViewOp::create(b, b.getUnknownLoc(), type, buffer);
  }

  void launch(graph::Kernel kernel) {
    const bool isFused = isa<graph::FusedOp>(kernel);
    const auto viewsOf = [&](ValueRange values) {
      return llvm::map_to_vector(
          values, [&](Value value) { return viewOf(value, isFused); });
    };
    const SmallVector<Value> inputs = viewsOf(kernel->getOperands());
    const SmallVector<Value> outputs = viewsOf(kernel->getResults());
    Value workspace;
    if (const int64_t size = kernel.getWorkspaceBytes(); size > 0) {
      const Value buffer = makeBuffer(kernel.getLoc(), categories::kWorkspace,
                                      workspaces.lookup(kernel), size);
      workspace =
          exec::ViewOp::create(b, b.getUnknownLoc(), buffer.getType(), buffer);
    }

    NamedAttrList options;
    kernel->getName().populateInherentAttrs(kernel, options);
    options.erase("operandSegmentSizes");
    options.erase("workspace");
    auto launch = exec::LaunchOp::create(
        b, kernel.getLoc(), kernel->getName().stripDialect(), inputs, outputs,
        workspace, options.getDictionary(b.getContext()),
        APFloat(estimateSeconds(kernel, target)),
        kernel->hasAttr(attributes::kRecomputed));
    if (isFused)
      launch.getScalars().takeBody(kernel->getRegion(0));
  }

  graph::EntryOp entry;
  const Target &target;
  OpBuilder b;
  DenseMap<StringRef, std::pair<graph::VariableOp, int64_t>> variables;
  DenseMap<Value, int64_t> places;
  DenseMap<Operation *, int64_t> workspaces;
  DenseMap<Value, Value> buffers;
};

struct ShareBuffers : impl::ShareBuffersBase<ShareBuffers> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Target target = Target::of(module);
    const PersistentRegion persistent(module);
    OpBuilder b(&getContext());
    for (auto [variable, offset] : persistent.offsets) {
      b.setInsertionPointAfter(variable);
      exec::PlaceOp::create(b, variable.getLoc(), variable.getSymName(),
                            offset);
    }

    int64_t transient = 0;
    for (const graph::EntryOp entry :
         llvm::to_vector(module.getOps<graph::EntryOp>())) {
      const std::optional<StorageModel> model =
          StorageModel::build(entry, target);
      if (!model)
        return signalPassFailure();
      const std::vector<planning::Copy> copies =
          findCopies(model->problem, inGivenOrder(model->problem));
      const planning::Packing packing =
          share ? packCopies(copies) : placeApart(copies);
      transient = std::max(transient, packing.size);
      EntryLowering lowering(entry, persistent, target);
      lowering.place(*model, copies, packing.offsets, persistent.size);
      lowering.run();
    }
    setInteger(module, attributes::kPersistent, persistent.size);
    setInteger(module, attributes::kArena, persistent.size + transient);
  }
};

} // namespace
} // namespace memopt
