#include "memopt/Transforms/Passes.h"

#include "Linears.h"
#include "Transforms/Rewriting.h"
#include "base/Error.h"
#include "base/Names.h"
#include "memopt/Support/Module.h"

#include "llvm/ADT/StringExtras.h"

#include <map>
#include <set>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_INSERTLORA
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// Above the streams of the model's own dropout.
constexpr int64_t kFirstStream = int64_t{1} << 32;
/// PEFT's name for every linear layer but the head.
constexpr std::string_view kAllLinear = "all-linear";

[[noreturn]] void refuseTarget(ModuleOp module, const std::string &target,
                               ArrayRef<Linear> linears) {
  for (VariableOp variable : module.getOps<VariableOp>())
    if (variable.isParameter() &&
        endsWithPath(ownerOf(nameInModel(variable)), target))
      fail("the LoRA target '", target, "' is no linear layer; --train='",
           target, ".*' trains it whole");
  std::set<std::string> names;
  for (const Linear &linear : linears)
    names.insert(linear.path.substr(linear.path.rfind('.') + 1));
  fail("the LoRA target '", target,
       "' matches no linear layer; their names end in ",
       llvm::join(names, ", "));
}

std::vector<Linear> chooseLayers(EntryOp entry, ArrayRef<std::string> targets) {
  std::vector<Linear> linears = findLinears(entry);
  if (linears.empty())
    fail("LoRA adapts linear layers, and the model has none");
  for (Linear &linear : linears)
    if (linear.path.empty() && linear.weight.getLayer() == Layer::Linear &&
        (linear.weight.getSymName().starts_with("val_") ||
         linear.weight.getSymName().starts_with("onnx::")))
      fail("LoRA needs the names of modules, and the exporter renamed a weight "
           "to '",
           linear.weight.getSymName().str(),
           "'; use memopt.export, or export with optimize=False");
  std::erase_if(linears,
                [](const Linear &linear) { return linear.path.empty(); });
  for (const std::string &target : targets)
    if (target != kAllLinear &&
        llvm::none_of(linears, [&](const Linear &linear) {
          return endsWithPath(linear.path, target);
        }))
      refuseTarget(entry->getParentOfType<ModuleOp>(), target, linears);
  const bool takesAll =
      targets.empty() || llvm::is_contained(targets, kAllLinear);
  std::erase_if(linears, [&](Linear &linear) {
    if (takesAll && linear.weight.getLayer() == Layer::Linear)
      return false;
    return llvm::none_of(targets, [&](const std::string &target) {
      return endsWithPath(linear.path, target);
    });
  });
  if (linears.empty())
    fail("the model has no named linear layer but its head; name that with "
         "--lora-targets");
  return linears;
}

struct InsertLora : impl::InsertLoraBase<InsertLora> {
  using Base::Base;

  void runOnOperation() override {
    const EntryOp entry = getImportedEntry(getOperation());
    if (!entry)
      return signalPassFailure();
    try {
      insert(entry);
    } catch (const Error &error) {
      emitError(UnknownLoc::get(&getContext()), error.what());
      signalPassFailure();
    }
  }

  void insert(EntryOp entry) {
    constexpr int64_t kHighestRank = 65536;
    if (rank <= 0 || rank > kHighestRank)
      fail("--lora-rank must be from 1 to ", kHighestRank, ", not ",
           rank.getValue());
    if (!(alpha > 0 && std::isfinite(alpha)))
      fail("--lora-alpha must be positive, not ", alpha.getValue());
    if (!(dropout >= 0 && dropout < 1))
      fail("--lora-dropout must be at least 0 and below 1, not ",
           dropout.getValue());
    if (!getOperation().getOps<AdapterOp>().empty())
      fail("the model has adapters already; leave out --lora-rank, and train "
           "them with "
           "--train='*lora_*'");
    std::vector<Linear> layers = chooseLayers(entry, targets);
    for (VariableOp variable : getOperation().getOps<VariableOp>())
      if (freeze && variable.isParameter())
        variable.setRole(VariableRole::Frozen);
    // A module that runs twice has one adapter.
    std::map<std::string, std::pair<VariableOp, VariableOp>> factors;
    int64_t stream = kFirstStream;
    for (Linear &layer : layers) {
      graph::Builder b(layer.product);
      b.setInsertionPointAfter(layer.product);
      auto &[down, up] = factors[layer.path];
      if (!down)
        std::tie(down, up) = declareFactors(b, entry, layer);
      const auto apply = [&](Value rows, VariableOp factor) {
        return b.matmul(rows, b.swapAxes(b.read(factor), 0, 1));
      };
      const Value input = b.dropout(layer.product.getLhs(), dropout, stream++);
      const Value sum =
          b.add(layer.product, b.mul(apply(apply(input, down), up), scale()));
      layer.product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
    }
  }

  double scale() const { return alpha / static_cast<double>(rank); }

  std::pair<VariableOp, VariableOp>
  declareFactors(graph::Builder &b, EntryOp entry, Linear &layer) {
    const auto declare = [&](StringRef name, ArrayRef<int64_t> shape) {
      return b.addVariable(
          getText(getOperation(), attributes::kPrefix) + layer.path + name,
          VariableRole::Trained, graph::Builder::tensor(shape, b.getF32Type()));
    };
    VariableOp down =
        declare(".lora_A.weight", {rank, layer.product.getDepth()});
    VariableOp up =
        declare(".lora_B.weight", {shapeOf(layer.product)[1], rank});
    graph::Builder(entry).make<AdapterOp>(layer.path, layer.weight.getSymName(),
                                          down.getSymName(), up.getSymName(),
                                          scale(), dropout.getValue());
    return {down, up};
  }
};

} // namespace
} // namespace memopt
