#include "memopt/Transforms/Passes.h"

#include "llvm/Support/GlobPattern.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SELECTPARAMETERS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using graph::VariableOp;
using graph::VariableRole;

/// A wrapper module prefixes every name, so a glob may start after any dot.
bool matches(const llvm::GlobPattern &glob, StringRef name) {
  for (; !name.empty(); name = name.split('.').second)
    if (glob.match(name))
      return true;
  return false;
}

/// No glob trains these, though one for a whole layer would match them.
DenseSet<StringRef> findStatistics(ModuleOp module) {
  DenseSet<StringRef> names;
  const SymbolTable symbols(module);
  module.walk([&](graph::AssignOp update) {
    if (!symbols.lookup<VariableOp>(update.getVariable()).isParameter())
      names.insert(update.getVariable());
  });
  module.walk([&](graph::BatchNormOp norm) {
    for (const Value statistic : norm.getOperands().drop_front(3))
      if (auto read = statistic.getDefiningOp<graph::ReadOp>())
        names.insert(read.getVariable());
  });
  return names;
}

LogicalResult forEachMatch(ModuleOp module, const std::string &pattern,
                           function_ref<void(VariableOp)> action) {
  const Location unknown = UnknownLoc::get(module.getContext());
  auto glob = llvm::GlobPattern::create(pattern);
  if (!glob)
    return emitError(unknown)
           << "'" << pattern
           << "' is not a glob: " << toString(glob.takeError());
  const DenseSet<StringRef> statistics = findStatistics(module);
  StringRef example;
  bool matched = false;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    if (variable.getRole() > VariableRole::Buffer ||
        !variable.getType().getElementType().isF32() ||
        statistics.contains(variable.getSymName()))
      continue;
    SmallVector<StringRef> names = {variable.getSymName()};
    if (example.empty() || variable.isParameter())
      example = names[0];
    if (const StringAttr stack = variable.getPartOfAttr())
      names.push_back(stack);
    if (const ArrayAttr aliases = variable.getAliasesAttr())
      llvm::append_range(names, aliases.getAsValueRange<StringAttr>());
    if (llvm::any_of(names,
                     [&](StringRef name) { return matches(*glob, name); })) {
      matched = true;
      action(variable);
    }
  }
  if (!matched)
    return emitError(unknown)
           << "'" << pattern << "' matches no weight; their names are like '"
           << example << "'";
  return success();
}

void freezeIfTrained(VariableOp variable) {
  if (variable.getRole() == VariableRole::Trained)
    variable.setRole(VariableRole::Frozen);
}

struct SelectParameters : impl::SelectParametersBase<SelectParameters> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!train.empty() && freeze.empty())
      llvm::for_each(module.getOps<VariableOp>(), freezeIfTrained);
    for (const std::string &pattern : freeze)
      if (failed(forEachMatch(module, pattern, freezeIfTrained)))
        signalPassFailure();
    for (const std::string &pattern : train)
      if (failed(forEachMatch(module, pattern, [](VariableOp variable) {
            variable.setRole(VariableRole::Trained);
          })))
        signalPassFailure();
    const auto keepExact = [](VariableOp variable) { variable.setExact(true); };
    for (const std::string &pattern : exact) {
      // A whole name may also be the end of others.
      if (auto named = module.lookupSymbol<VariableOp>(pattern))
        keepExact(named);
      else if (failed(forEachMatch(module, pattern, keepExact)))
        signalPassFailure();
    }
  }
};

} // namespace
} // namespace memopt
