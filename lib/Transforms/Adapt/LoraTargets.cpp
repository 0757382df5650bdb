#include "LoraTargets.h"

#include "base/Error.h"
#include "base/Names.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>
#include <map>
#include <set>

using namespace mlir;

namespace memopt {

using namespace graph;

namespace {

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

/// `NAME`, `NAME:RANK:ALPHA`, or `!NAME` to leave layers out.
struct Wish {
  Wish(StringRef text, const LoraSize &usual)
      : excludes(text.consume_front("!")), name(text.split(':').first),
        size(usual) {
    if (!text.contains(':'))
      return;
    const auto [rank, alpha] = text.split(':').second.split(':');
    if (rank.getAsInteger(10, size.rank) || alpha.getAsDouble(size.alpha))
      fail("the LoRA target '", text.str(), "' is not NAME:RANK:ALPHA");
    size.check();
  }

  bool excludes;
  std::string name;
  LoraSize size;
};

/// The last wish that names a layer decides.
template <typename Kind>
std::vector<std::pair<Kind, LoraSize>> choose(const std::vector<Kind> &layers,
                                              ArrayRef<Wish> wishes) {
  std::vector<std::pair<Kind, LoraSize>> chosen;
  for (const Kind &layer : layers) {
    const auto last =
        std::find_if(wishes.rbegin(), wishes.rend(), [&](const Wish &wish) {
          return isTarget(layer, wish.name);
        });
    if (last != wishes.rend() && !last->excludes)
      chosen.emplace_back(layer, last->size);
  }
  return chosen;
}

void refuseRenamed(Linear linear) {
  const StringRef name = linear.weight.getSymName();
  if (linear.path.empty() && linear.weight.getLayer() == Layer::Linear &&
      (name.starts_with("val_") || name.starts_with("onnx::")))
    fail("LoRA needs the names of modules, and the exporter renamed a weight "
         "to '",
         name.str(), "'; use memopt.export, or export with optimize=False");
}

[[noreturn]] void refuseTarget(ModuleOp module, const std::string &target,
                               ArrayRef<Linear> linears,
                               ArrayRef<Experts> experts) {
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

} // namespace

void LoraSize::check() const {
  constexpr int64_t kHighestRank = 65536;
  if (rank <= 0 || rank > kHighestRank)
    fail("--lora-rank must be from 1 to ", kHighestRank, ", not ", rank);
  if (!(alpha > 0 && std::isfinite(alpha)))
    fail("--lora-alpha must be positive, not ", alpha);
}

LoraTargets::LoraTargets(EntryOp entry, ArrayRef<std::string> texts,
                         const LoraSize &usual) {
  std::vector<Linear> allLinears = findLinears(entry);
  const std::vector<Experts> allExperts = findExperts(entry);
  if (allLinears.empty() && allExperts.empty())
    fail("LoRA adapts linear layers, and the model has none");
  llvm::for_each(allLinears, refuseRenamed);
  std::erase_if(allLinears,
                [](const Linear &linear) { return linear.path.empty(); });
  SmallVector<Wish> wishes;
  if (texts.empty() || texts.front().starts_with('!'))
    wishes.emplace_back(kAllLinear, usual);
  for (const std::string &text : texts) {
    const Wish &wish = wishes.emplace_back(text, usual);
    const auto matches = [&](const auto &layer) {
      return isTarget(layer, wish.name);
    };
    if (wish.name != kAllLinear && llvm::none_of(allLinears, matches) &&
        llvm::none_of(allExperts, matches))
      refuseTarget(entry->getParentOfType<ModuleOp>(), wish.name, allLinears,
                   allExperts);
  }
  linears = choose(allLinears, wishes);
  experts = choose(allExperts, wishes);
  if (linears.empty() && experts.empty())
    fail("the model has no named linear layer but its head; name that with "
         "--lora-targets");
}

std::string LoraTargets::findWrapper(const Experts &layer) const {
  std::string path = ownerOf(nameInModel(layer.weight));
  llvm::SetVector<Operation *> siblings;
  for (const Experts &other : llvm::make_first_range(experts))
    if (ownerOf(nameInModel(other.weight)) == path)
      siblings.insert(other.weight);
  for (; siblings.back() != layer.weight; siblings.pop_back())
    path += ".base_layer";
  return path;
}

} // namespace memopt
