#include "format/Migrate.h"

#include "kernels/Contract.h"

#include <algorithm>

namespace memopt {
namespace {

using kernels::Arity;

/// Version 1 leaves out zeros, spells a list as `name.0`, `name.1` and so on,
/// and has attributes that only the compiler read.
void completeAttributes(Launch &launch, const kernels::Contract &contract) {
  Launch old;
  old.attributes.swap(launch.attributes);
  for (const auto &[name, kind] : contract.attributes) {
    const format::AttributeT *found = findAttribute(old, name);
    auto &attribute = *launch.attributes.emplace_back(
        new format::AttributeT(found ? *found : format::AttributeT()));
    attribute.name = name;
    attribute.kind = kind;
    while (kind == AttributeKind::Integers && attribute.integers.size() < 8 &&
           (found = findAttribute(
                old, concat(name, ".", attribute.integers.size()))))
      attribute.integers.push_back(found->integer);
  }
}

/// Version 1 has no names, so optional operands follow from their number.
void nameInOrder(const std::vector<std::unique_ptr<View>> &views,
                 std::span<const kernels::Operand> operands) {
  int64_t spare =
      std::ssize(views) -
      std::ranges::count(operands, Arity::One, &kernels::Operand::arity);
  auto next = views.begin();
  for (const auto &[name, arity] : operands) {
    int64_t count = 1;
    if (arity != Arity::One) {
      count =
          std::clamp<int64_t>(spare, 0, arity == Arity::Many ? INT64_MAX : 1);
      spare -= count;
    }
    for (; count > 0 && next != views.end(); --count)
      (*next++)->operand = name;
  }
}

/// Attention has several optional inputs, and attributes tell of the last two.
std::vector<kernels::Operand> settleInputs(const Launch &launch,
                                           const kernels::Contract &contract) {
  std::vector<kernels::Operand> inputs;
  for (const kernels::Operand &input : contract.inputs) {
    if (input.name != "random_keys" && input.name != "blocks")
      inputs.push_back(input);
    else if (input.name == "blocks" ? integerAttribute(launch, "block_size") > 0
                                    : realAttribute(launch, "dropout") > 0)
      inputs.push_back({input.name});
  }
  return inputs;
}

} // namespace

void migrateLaunch(Launch &launch) {
  const kernels::Contract &contract = kernels::contractOf(launch.kernel);
  completeAttributes(launch, contract);
  nameInOrder(launch.inputs, settleInputs(launch, contract));
  nameInOrder(launch.outputs, contract.outputs);
}

void migrateProgram(Program &program) {
  if (program.version == 1)
    for (const auto &entry : program.entries)
      for (Launch *launch : launchesOf(*entry))
        if (launch)
          migrateLaunch(*launch);
  program.version = kProgramVersion;
}

} // namespace memopt
