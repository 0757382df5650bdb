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

/// `a.b.*` names all that lies inside a module, such as one tower of a model.
bool isInside(const std::string &path, StringRef target) {
  return target.ends_with(".*") &&
         StringRef("." + path).contains(("." + target.drop_back()).str());
}

/// Also by the names that these had when each expert was a module.
bool isTarget(const Experts &layer, const std::string &target) {
  static const std::map<std::string, std::string> kJoined = {
      {"gate_proj", "gate_up_proj"},
      {"up_proj", "gate_up_proj"},
      {"w1", "gate_up_proj"},
      {"w3", "gate_up_proj"},
      {"w2", "down_proj"}};
  const std::string name = nameInModel(layer.weight);
  const size_t start = target.rfind('.') + 1;
  const auto joined = kJoined.find(target.substr(start));
  return target == kAllLinear || endsWithPath(name, target) ||
         isInside(name, target) ||
         (joined != kJoined.end() &&
          endsWithPath(name, target.substr(0, start) + joined->second));
}

bool isTarget(Linear layer, const std::string &target) {
  return target == kAllLinear || isInside(layer.path, target)
             ? layer.weight.getLayer() == Layer::Linear
             : endsWithPath(layer.path, target);
}

/// The layers that get an adapter.
class Layers {
public:
  Layers(EntryOp entry, ArrayRef<std::string> targets)
      : linears(findLinears(entry)), experts(findExperts(entry)) {
    if (linears.empty() && experts.empty())
      fail("LoRA adapts linear layers, and the model has none");
    llvm::for_each(linears, refuseRenamed);
    std::erase_if(linears,
                  [](const Linear &linear) { return linear.path.empty(); });
    for (const std::string &target : targets) {
      const auto matches = [&](const auto &layer) {
        return isTarget(layer, target);
      };
      if (target != kAllLinear && llvm::none_of(linears, matches) &&
          llvm::none_of(experts, matches))
        refuseTarget(entry->getParentOfType<ModuleOp>(), target);
    }
    const auto isLeftOut = [&](const auto &layer) {
      return llvm::none_of(targets, [&](const std::string &target) {
        return isTarget(layer, target);
      });
    };
    std::erase_if(linears, isLeftOut);
    std::erase_if(experts, isLeftOut);
    if (linears.empty() && experts.empty())
      fail("the model has no named linear layer but its head; name that with "
           "--lora-targets");
  }

  /// PEFT wraps a module once for each weight of experts, the first innermost.
  std::string findWrapper(const Experts &layer) const {
    std::string path = ownerOf(nameInModel(layer.weight));
    llvm::SetVector<Operation *> siblings;
    for (const Experts &other : experts)
      if (ownerOf(nameInModel(other.weight)) == path)
        siblings.insert(other.weight);
    for (; siblings.back() != layer.weight; siblings.pop_back())
      path += ".base_layer";
    return path;
  }

  std::vector<Linear> linears;
  std::vector<Experts> experts;

private:
  static void refuseRenamed(Linear linear) {
    const StringRef name = linear.weight.getSymName();
    if (linear.path.empty() && linear.weight.getLayer() == Layer::Linear &&
        (name.starts_with("val_") || name.starts_with("onnx::")))
      fail("LoRA needs the names of modules, and the exporter renamed a weight "
           "to '",
           name.str(), "'; use memopt.export, or export with optimize=False");
  }

  [[noreturn]] void refuseTarget(ModuleOp module,
                                 const std::string &target) const {
    for (VariableOp variable : module.getOps<VariableOp>())
      if (variable.isParameter() &&
          endsWithPath(ownerOf(nameInModel(variable)), target) &&
          variable.getLayer() != Layer::Linear)
        fail("the LoRA target '", target, "' is no linear layer; --train='",
             target, ".*' trains it whole");
    std::set<std::string> names;
    const auto note = [&](const std::string &path) {
      names.insert(path.substr(path.rfind('.') + 1));
    };
    for (const Linear &linear : linears)
      note(linear.path);
    for (const Experts &layer : experts)
      note(nameInModel(layer.weight));
    fail("the LoRA target '", target,
         "' matches no linear layer; their names end in ",
         llvm::join(names, ", "));
  }
};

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
    std::vector<std::string> wanted(targets.begin(), targets.end());
    if (wanted.empty())
      wanted.emplace_back(kAllLinear);
    Layers layers(entry, wanted);
    for (VariableOp variable : getOperation().getOps<VariableOp>())
      if (freeze && variable.isParameter())
        variable.setRole(VariableRole::Frozen);
    factors.clear();
    int64_t stream = kFirstStream;
    for (Linear &layer : layers.linears)
      adapt(entry, layer, stream++);
    for (Experts &layer : layers.experts)
      adapt(entry, layer, layers.findWrapper(layer));
  }

  void adapt(EntryOp entry, Linear &layer, int64_t stream) {
    graph::Builder b(layer.product);
    b.setInsertionPointAfter(layer.product);
    const auto [down, up] = declareFactors(
        entry, layer.path, layer.weight, dropout,
        {layer.product.getDepth(), rank, shapeOf(layer.product)[1]});
    const auto apply = [&](Value rows, VariableOp factor) {
      return b.matmul(rows, b.swapAxes(b.read(factor), 0, 1));
    };
    const Value input = b.dropout(layer.product.getLhs(), dropout, stream);
    const Value sum =
        b.add(layer.product, b.mul(apply(apply(input, down), up), scale()));
    layer.product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
  }

  /// As in PEFT, there is no dropout, and the factors of all experts are
  /// [expert * rank, input] and [output, rank * expert].
  void adapt(EntryOp entry, Experts &layer, const std::string &path) {
    ExpertMatmulOp product = layer.product;
    graph::Builder b(product);
    b.setInsertionPointAfter(product);
    const int64_t experts = product.getExperts();
    const int64_t inputs = product.getDepth();
    const int64_t outputs = shapeOf(product)[2];
    const auto [down, up] = declareFactors(entry, path, layer.weight, 0,
                                           {inputs, experts * rank, outputs});
    const auto apply = [&](Value rows, Value weights) -> Value {
      return b.make<ExpertMatmulOp>(rows, weights, product.getChoices());
    };
    const Value thin = apply(
        product.getLhs(),
        b.swapAxes(b.reshape(b.read(down), {experts, rank, inputs}), 1, 2));
    const Value scaled = b.mul(thin, scale());
    const Value sum =
        b.add(product,
              apply(scaled,
                    b.transpose(b.reshape(b.read(up), {outputs, rank, experts}),
                                {2, 1, 0})));
    product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
  }

  double scale() const { return alpha / static_cast<double>(rank); }

  struct Sizes {
    int64_t inputs;
    int64_t thin;
    int64_t outputs;
  };

  /// A module that runs twice has one adapter.
  std::pair<VariableOp, VariableOp>
  declareFactors(EntryOp entry, const std::string &path, VariableOp weight,
                 double ratio, const Sizes &sizes) {
    auto &[down, up] = factors[path];
    if (down)
      return {down, up};
    graph::Builder b(&entry.getBody()->front());
    const auto declare = [&](StringRef name, ArrayRef<int64_t> shape) {
      return b.addVariable(
          getText(getOperation(), attributes::kPrefix) + path + name,
          VariableRole::Trained, graph::Builder::tensor(shape, b.getF32Type()));
    };
    down = declare(".lora_A.weight", {sizes.thin, sizes.inputs});
    up = declare(".lora_B.weight", {sizes.outputs, sizes.thin});
    graph::Builder(entry).make<AdapterOp>(path, weight.getSymName(),
                                          down.getSymName(), up.getSymName(),
                                          scale(), ratio);
    return {down, up};
  }

  std::map<std::string, std::pair<VariableOp, VariableOp>> factors;
};

} // namespace
} // namespace memopt
