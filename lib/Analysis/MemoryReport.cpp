#include "memopt/Analysis/MemoryReport.h"

#include "format/Error.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Exec/Ops.h"
#include "memopt/Support/Module.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include "format/Names.h"
#include "llvm/ADT/SetVector.h"
#include <map>
#include <set>

using namespace mlir;

namespace memopt {
namespace {

using Amounts = std::map<StringRef, int64_t>;

int64_t totalOf(const Amounts &amounts) {
  int64_t total = 0;
  for (const auto &[category, bytes] : amounts)
    total += bytes;
  return total;
}

/// The transient bytes that are live at an entry's fullest launch.
Amounts measurePeak(exec::EntryOp entry) {
  SmallVector<Operation *> ops;
  DenseMap<Operation *, Operation *> lastUser;
  entry.walk([&](Operation *op) {
    ops.push_back(op);
    if (!isa<exec::LaunchOp, exec::OutputOp>(op))
      return;
    // A buffer from outside a loop lasts through all of it.
    for (const Value view : op->getOperands())
      if (const exec::BufferOp buffer = exec::storageOf(view))
        lastUser[buffer] =
            buffer->getBlock() == op->getBlock() ? op : op->getParentOp();
  });
  // By offset, so that a result takes the place of the operand it overwrites.
  std::map<int64_t, exec::BufferOp> live;
  Amounts peak;
  for (Operation *op : ops) {
    if (auto buffer = dyn_cast<exec::BufferOp>(op);
        buffer && !buffer.getVariable())
      live[buffer.getOffset()] = buffer;
    if (!isa<exec::LaunchOp, exec::LoopOp>(op))
      continue;
    Amounts now;
    for (auto &[offset, buffer] : live)
      now[buffer.getCategory()] += alignSize(buffer.getSize());
    if (totalOf(now) > totalOf(peak))
      peak = now;
    std::erase_if(live, [&](const auto &placed) {
      return lastUser.lookup(placed.second) == op;
    });
  }
  return peak;
}

bool hasDenseMask(exec::LaunchOp launch) {
  if (launch.getKernel() !=
          graph::AttentionOp::getOperationName().split('.').second ||
      launch.getInputs().size() < 4 || rankOf(launch.getInputs()[3]) != 4)
    return false;
  const auto type = cast<MemRefType>(launch.getInputs()[3].getType());
  const SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  return strides[2] != 0 && strides[3] != 0;
}

void noteFrozenHead(ModuleOp planned, std::vector<std::string> &notes) {
  llvm::SetVector<std::string, std::vector<std::string>, std::set<std::string>>
      globs;
  for (graph::VariableOp variable : planned.getOps<graph::VariableOp>())
    if (variable.getLayer() == graph::Layer::Head &&
        variable.getRole() == graph::VariableRole::Frozen)
      globs.insert(ownerOf(variable.getSymName()) + ".*");
  if (!globs.empty() && !planned.getOps<graph::AdapterOp>().empty())
    notes.push_back("the head is frozen; if it is new, add --train='" +
                    llvm::join(globs, ",") + "'");
}

} // namespace

MemoryReport::MemoryReport(ModuleOp planned)
    : budgetBytes(getInteger(planned, attributes::kBudget)),
      arenaBytes(getInteger(planned, attributes::kArena)) {
  Amounts amounts;
  int64_t allLaunches = 0;
  for (const auto [index, entry] :
       llvm::enumerate(planned.getOps<exec::EntryOp>())) {
    if (const Amounts peak = measurePeak(entry);
        totalOf(peak) > totalOf(amounts))
      amounts = peak;
    const bool trains = index == 0;
    entry->walk([&](exec::LaunchOp launch) {
      const int64_t turns = exec::turnsOf(launch);
      allLaunches += turns;
      if (!trains)
        return;
      launches += turns;
      recomputedLaunches += launch.getRecomputed() ? turns : 0;
      stepSeconds +=
          static_cast<double>(turns) * launch.getSeconds().convertToDouble();
      if (notes.empty() && hasDenseMask(launch))
        notes.push_back(
            concat("the attention mask of '", labelOf(launch).str(),
                   "' is more than padding and causality, so it is "
                   "stored whole and grows with the square of length"));
    });
  }
  for (graph::VariableOp variable : planned.getOps<graph::VariableOp>()) {
    amounts[exec::categoryOf(variable)] +=
        alignSize(bytesOf(variable.getType()));
    if (variable.getRole() == graph::VariableRole::Frozen ||
        variable.getRole() == graph::VariableRole::Buffer)
      notTrained.push_back(variable.getSymName().str());
  }
  noteFrozenHead(planned, notes);
  savings = listSavings(planned);

  const Target profile = Target::of(planned);
  target = profile.name;
  peakBytes = profile.peakBytes(arenaBytes, allLaunches);
  unoptimizedBytes =
      std::max(peakBytes, getInteger(planned, attributes::kUnoptimized));
  amounts["fragmentation"] = arenaBytes - totalOf(amounts);
  amounts["runtime"] = peakBytes - arenaBytes;
  for (const StringRef row :
       {"runtime", "weights", "gradients", "optimizer", "activations",
        "workspace", "communication", "fragmentation"})
    breakdown.emplace_back(row, amounts[row]);
}

int64_t MemoryReport::bytesIn(StringRef row) const {
  for (const auto &[name, bytes] : breakdown)
    if (name == row)
      return bytes;
  return 0;
}

void MemoryReport::printTable(raw_ostream &out) const {
  const auto printRow = [&](StringRef name, int64_t bytes,
                            const Twine &remark) {
    out << llvm::formatv("  {0,-14}{1,12}", name, describeBytes(bytes))
        << remark << "\n";
  };
  out << "memory at the peak, planned for " << target << "\n";
  for (const auto &[name, bytes] : breakdown)
    if (bytes > 0)
      printRow(name, bytes, "");
  printRow("peak", peakBytes,
           budgetBytes > 0 ? "  of a budget of " + describeBytes(budgetBytes)
                           : "");
  printRow("unoptimized", unoptimizedBytes,
           "  without sharing or recomputation");
  if (!savings.empty())
    out << "saved, against the same plan without each\n";
  for (const Saving &saving : savings)
    printRow(saving.lever, saving.bytes, "  " + saving.remark);
  out << llvm::formatv("predicted step: {0:F1} ms in {1} launches, {2} of them "
                       "recomputation\n",
                       1000 * stepSeconds, launches, recomputedLaunches);
  constexpr size_t kListed = 4;
  if (!notTrained.empty())
    out << "not trained: "
        << llvm::join(ArrayRef(notTrained).take_front(kListed), ", ")
        << (notTrained.size() > kListed
                ? concat(" and ", notTrained.size() - kListed, " more")
                : "")
        << "\n";
  for (const std::string &note : notes)
    out << "note: " << note << "\n";
}

void MemoryReport::printJson(raw_ostream &out) const {
  llvm::json::OStream json(out, 2);
  const auto printList = [&](StringRef key, ArrayRef<std::string> texts) {
    json.attributeArray(key, [&] {
      for (const std::string &text : texts)
        json.value(llvm::json::isUTF8(text) ? text : llvm::json::fixUTF8(text));
    });
  };
  json.object([&] {
    json.attribute("target", target);
    json.attribute("peak_bytes", peakBytes);
    json.attribute("budget_bytes", budgetBytes);
    json.attribute("unoptimized_bytes", unoptimizedBytes);
    json.attribute("arena_bytes", arenaBytes);
    // No pass offloads to the host.
    json.attribute("host_bytes", 0);
    json.attribute("step_seconds", stepSeconds);
    json.attribute("launches", launches);
    json.attribute("recomputed_launches", recomputedLaunches);
    json.attributeObject("breakdown", [&] {
      for (const auto &[name, bytes] : breakdown)
        json.attribute(name, bytes);
    });
    json.attributeObject("savings", [&] {
      for (const Saving &saving : savings)
        json.attribute(saving.lever, saving.bytes);
    });
    printList("not_trained", notTrained);
    printList("notes", notes);
  });
  out << "\n";
}

} // namespace memopt
