#include "memopt/Report/MemoryReport.h"

#include "base/Error.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Exec/Ops.h"
#include "memopt/Report/MemoryTrace.h"
#include "memopt/Support/Module.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include "base/Names.h"
#include "format/Program.h"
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
  const MemoryTrace trace(entry);
  Amounts peak;
  for (MemoryTrace::Span span : trace.spans)
    if (span.covers(trace.peakLaunch))
      peak[span.buffer.getCategory()] += span.bytes;
  if (llvm::is_contained(
          {entries::kEncode, entries::kPrefill, entries::kDecode},
          std::string_view(entry.getSymName())))
    for (graph::VariableOp variable :
         entry->getParentOfType<ModuleOp>().getOps<graph::VariableOp>())
      if (variable.getRole() == graph::VariableRole::Cache)
        peak[exec::categories::kActivations] +=
            alignSize(bytesOf(variable.getType()));
  return peak;
}

bool hasDenseMask(exec::LaunchOp launch) {
  const Value bias = launch.findInput("bias");
  if (launch.getKernel() != "attention" || !bias || rankOf(bias) != 4)
    return false;
  const auto type = cast<MemRefType>(bias.getType());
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

std::string inUtf8(StringRef text) {
  return llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text);
}

void MemoryReport::countLaunches(exec::EntryOp train) {
  for (exec::InputOp input : train.getOps<exec::InputOp>())
    batchBytes += alignSize(bytesOf(input.getView().getType()));
  train->walk([&](exec::LaunchOp launch) {
    if (launch.getKernel() == StringRef(kAwait))
      return;
    const int64_t turns = exec::turnsOf(launch);
    const int64_t count = exec::recordedTurnsOf(launch) * launch.getLaunches();
    launches += count;
    recomputedLaunches += launch.getRecomputed() ? count : 0;
    const double seconds =
        static_cast<double>(turns) * launch.getSeconds().convertToDouble();
    stepSeconds += seconds;
    if (const auto sent = launch.getSentAttr()) {
      sentBytes += turns * sent.getInt();
      sendingSeconds += seconds;
    }
    if (notes.empty() && hasDenseMask(launch))
      notes.push_back(concat("the attention mask of '", labelOf(launch).str(),
                             "' is more than padding, causality and a window, "
                             "so it is stored whole "
                             "and grows with the square of length"));
  });
}

MemoryReport::MemoryReport(ModuleOp planned)
    : budgetBytes(getInteger(planned, attributes::kBudget)),
      arenaBytes(getInteger(planned, attributes::kArena)),
      hostBytes(getInteger(planned, attributes::kHost)), gpus(ranksOf(planned)),
      sharding(gpus > 1 ? getText(planned, attributes::kSharding)
                        : "replicated"),
      packing(RowPacking::of(planned)) {
  Amounts amounts;
  for (const auto [index, entry] :
       llvm::enumerate(planned.getOps<exec::EntryOp>())) {
    if (const Amounts peak = measurePeak(entry);
        totalOf(peak) > totalOf(amounts))
      amounts = peak;
    if (index == 0)
      countLaunches(entry);
  }
  // Planning knows how far copies overlap with kernels.
  if (planned->hasAttr(attributes::kStepTime))
    stepSeconds = getSeconds(planned, attributes::kStepTime);
  for (graph::VariableOp variable : planned.getOps<graph::VariableOp>()) {
    if (!variable.getOnHost() &&
        variable.getRole() != graph::VariableRole::Cache)
      amounts[exec::categoryOf(variable)] +=
          alignSize(bytesOf(variable.getType()));
    if (variable.getRole() == graph::VariableRole::Frozen ||
        variable.getRole() == graph::VariableRole::Buffer)
      notTrained.push_back(variable.getSymName().str());
  }
  noteFrozenHead(planned, notes);
  for (const StringRef note : getTexts(planned, attributes::kNotes))
    notes.push_back(note.str());

  const Target profile = Target::of(planned);
  target = profile.name;
  isEstimate = profile.isGpu() && !profile.isMeasured;
  const int64_t inboxBytes = getInteger(planned, attributes::kInbox);
  arenaBytes += inboxBytes;
  amounts["activations"] += inboxBytes;
  if (profile.isGpu() && inboxBytes == 0)
    uploadSeconds = static_cast<double>(batchBytes) / profile.hostBandwidth;
  stepSeconds += uploadSeconds;
  host = HostReport(planned, batchBytes);
  if (host.note)
    notes.push_back(*host.note);
  const double waiting =
      uploadSeconds + getSeconds(planned, attributes::kLinkWait);
  linkWaitShare = stepSeconds > 0 ? std::min(waiting / stepSeconds, 1.0) : 0;
  const int64_t branchBytes = getInteger(planned, attributes::kBranches);
  const int64_t graphs =
      packing ? std::max<int64_t>(std::ssize(packing->recorded), 1) : 1;
  runningBytes =
      profile.runningBytes(arenaBytes + branchBytes +
                           profile.overheadOf(graphs * launches, hostBytes));
  peakBytes =
      std::max(runningBytes, profile.isGpu() ? profile.startupBytes : 0);
  unoptimizedBytes =
      std::max(peakBytes, getInteger(planned, attributes::kUnoptimized));
  savings =
      listSavings(planned, runningBytes - inboxBytes - branchBytes -
                               profile.overheadOf((graphs - 1) * launches, 0));
  amounts["fragmentation"] = arenaBytes - totalOf(amounts);
  const int64_t ncclBytes = gpus > 1 ? profile.ncclBytes : 0;
  amounts[exec::categories::kCommunication] += ncclBytes;
  amounts["runtime"] = peakBytes - arenaBytes - ncclBytes;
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
  out << "memory at the peak"
      << (gpus > 1 ? concat(" on each of ", gpus, " GPUs") : "")
      << ", planned for " << target
      << (isEstimate
              ? " (an estimated profile; memopt-run --probe measures one)"
              : "")
      << "\n";
  for (const auto &[name, bytes] : breakdown)
    if (bytes > 0)
      printRow(name, bytes, "");
  printRow("peak", peakBytes,
           budgetBytes > 0 ? "  of a budget of " + describeBytes(budgetBytes)
                           : "");
  if (runningBytes < peakBytes)
    printRow("running", runningBytes,
             "  after the moment in which CUDA starts");
  printRow("unoptimized", unoptimizedBytes,
           "  without sharing or recomputation");
  if (hostBytes > 0)
    printRow("on the host", hostBytes,
             concat(host.stagedBytes == 0          ? "  pinned"
                    : host.stagedBytes < hostBytes ? "  partly pinned"
                                                   : "  not pinned",
                    "; --host-budget caps it",
                    gpus > 1 && host.frozenBytes > 0
                        ? "; a machine's GPUs share " +
                              describeBytes(host.frozenBytes)
                        : ""));
  printRow("host's peak", host.peakBytes, "  of the whole process");
  if (!savings.empty())
    out << "saved by each lever\n";
  for (const Saving &saving : savings)
    printRow(
        saving.lever, saving.bytes,
        "  " + saving.remark +
            (saving.seconds > 0
                 ? llvm::formatv(", for {0:F1} ms", 1000 * saving.seconds).str()
                 : ""));
  out << llvm::formatv("predicted step: {0:F1} ms in {1} launches, {2} of them "
                       "recomputation\n",
                       1000 * stepSeconds, launches, recomputedLaunches);
  if (hostBytes > 0)
    out << llvm::formatv("a step fetches {0} from the host and spills {1}, and "
                         "waits for that {2:F1}% of its time\n",
                         describeBytes(host.fetchedBytes),
                         describeBytes(host.spilledBytes), 100 * linkWaitShare);
  if (packing)
    out << llvm::formatv("rows lie end to end, with at most {0} tokens in "
                         "flight; the prediction "
                         "is for a usual step of {1:F0}\n",
                         packing->slots,
                         packing->usualTurns * packing->usualTokens);
  if (gpus > 1)
    out << llvm::formatv("sharding: {0}; each GPU sends {1} a step, in a "
                         "predicted {2:F1} ms that kernels partly hide\n",
                         sharding, describeBytes(sentBytes),
                         1000 * sendingSeconds);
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
        json.value(inUtf8(text));
    });
  };
  json.object([&] {
    json.attribute("target", inUtf8(target));
    json.attribute("target_estimated", isEstimate);
    json.attribute("peak_bytes", peakBytes);
    json.attribute("running_bytes", runningBytes);
    json.attribute("budget_bytes", budgetBytes);
    json.attribute("unoptimized_bytes", unoptimizedBytes);
    json.attribute("arena_bytes", arenaBytes);
    json.attribute("host_bytes", hostBytes);
    json.attribute("host_frozen_bytes", host.frozenBytes);
    json.attribute("host_staged_bytes", host.stagedBytes);
    json.attribute("host_peak_bytes", host.peakBytes);
    json.attribute("fetched_bytes", host.fetchedBytes);
    json.attribute("spilled_bytes", host.spilledBytes);
    json.attribute("link_wait_share", linkWaitShare);
    json.attribute("step_seconds", stepSeconds);
    json.attribute("tokens_in_flight", packing ? packing->slots : 0);
    json.attribute("gpus", gpus);
    json.attribute("sharding", inUtf8(sharding));
    json.attribute("communicated_bytes", sentBytes);
    json.attribute("communication_seconds", sendingSeconds);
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
    json.attributeObject("costs", [&] {
      for (const Saving &saving : savings)
        json.attribute(saving.lever, saving.seconds);
    });
    printList("not_trained", notTrained);
    printList("notes", notes);
  });
  out << "\n";
}

} // namespace memopt
