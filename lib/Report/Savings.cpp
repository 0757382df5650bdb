#include "memopt/Report/Savings.h"

#include "base/Error.h"
#include "format/Program.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Exec/Ops.h"
#include "memopt/Support/Module.h"
#include "llvm/ADT/StringExtras.h"
#include <map>

using namespace mlir;

namespace memopt {
namespace {

using graph::VariableOp;
using graph::VariableRole;

struct Tally {
  void add(VariableOp variable) {
    values += variable.countValues();
    bytes += bytesOf(variable.getWholeType());
  }

  int64_t values = 0;
  int64_t bytes = 0;
};

/// What a module keeps, by the kind of variable.
struct Census {
  explicit Census(ModuleOp planned) {
    DenseSet<StringRef> factors;
    for (graph::AdapterOp adapter : planned.getOps<graph::AdapterOp>())
      factors.insert_range(ArrayRef{adapter.getDown(), adapter.getUp()});
    for (VariableOp variable : planned.getOps<VariableOp>()) {
      if (variable.getRole() == VariableRole::Trained)
        trained.add(variable);
      else if (variable.getRole() == VariableRole::Frozen)
        frozen.add(variable);
      else if (variable.getRole() == VariableRole::Optimizer)
        state.add(variable);
      if (factors.contains(variable.getSymName()))
        adapters.add(variable);
      if (variable.getEncoding())
        quantized.add(variable);
      onOtherRanks +=
          bytesOf(variable.getWholeType()) - bytesOf(variable.getType());
    }
    planned.walk([&](exec::LaunchOp launch) {
      // A product of experts decodes its weight itself.
      const auto encoding = launch.getOptions().getAs<IntegerAttr>("encoding");
      if (encoding && encoding.getInt() != 0 && !launch.getOutputs().empty())
        floatBytes =
            typeOf(launch.getOutputs()[0]).getElementTypeBitWidth() / 8;
      if (launch.getKernel() == "squared_norm")
        for (const Value gradient : launch.getInputs())
          gradientBytes += bytesOf(typeOf(gradient));
    });
  }

  int64_t savedByQuantization() const {
    return quantized.values * floatBytes - quantized.bytes;
  }

  Tally trained;
  Tally frozen;
  Tally state;
  Tally adapters;
  Tally quantized;
  int64_t gradientBytes = 0;
  int64_t onOtherRanks = 0;
  /// Of one weight that is expanded.
  int64_t floatBytes = 0;
};

/// A frozen value would cost what a trained one does; adapters would not exist.
int64_t measureFreezingSaving(const Census &census) {
  if (census.frozen.values == 0 || census.trained.values == 0)
    return 0;
  const double perValue =
      static_cast<double>(census.trained.bytes + census.state.bytes +
                          census.gradientBytes) /
      static_cast<double>(census.trained.values);
  return static_cast<int64_t>(perValue *
                              static_cast<double>(census.frozen.values -
                                                  census.adapters.values)) -
         census.frozen.bytes - census.savedByQuantization();
}

/// What the training entry does to save memory.
struct Work {
  explicit Work(exec::EntryOp train) {
    train->walk([&](Operation *op) {
      if (auto loop = dyn_cast<exec::LoopOp>(op)) {
        int64_t &most = turns[loop.getOver()];
        most = std::max(most, loop.getCount());
      }
      // The largest buffer of a loop over logits would be whole.
      auto buffer = dyn_cast<exec::BufferOp>(op);
      if (auto loop = dyn_cast<exec::LoopOp>(op->getParentOp());
          buffer && loop && loop.getOver() == graph::LoopKind::Logits &&
          buffer.getCategory() == exec::categories::kActivations)
        wholeLogits =
            std::max(wholeLogits, exec::turnsOf(buffer) * buffer.getSize());
      auto launch = dyn_cast<exec::LaunchOp>(op);
      if (!launch || needsAwait(launch.getKernel()))
        return;
      const double seconds = static_cast<double>(exec::turnsOf(launch)) *
                             launch.getSeconds().convertToDouble();
      computing += seconds;
      recomputing += launch.getRecomputed() ? seconds : 0;
    });
  }

  std::string describeChunks() const {
    std::vector<std::string> parts;
    using enum graph::LoopKind;
    for (const auto &[over, noun] : {std::pair(Batch, " micro-batches"),
                                     std::pair(Rows, " chunks of each MLP"),
                                     std::pair(Heads, " groups of heads"),
                                     std::pair(Logits, " chunks of logits")})
      if (const auto found = turns.find(over); found != turns.end())
        parts.push_back(concat(found->second, noun));
    return llvm::join(parts, ", ");
  }

  std::map<std::optional<graph::LoopKind>, int64_t> turns;
  int64_t wholeLogits = 0;
  double computing = 0;
  double recomputing = 0;
};

/// Each lever is credited with what it takes off the peak after those before
/// it.
void addLosslessSavings(ModuleOp planned, int64_t runningBytes,
                        std::vector<Saving> &savings) {
  const auto entries = planned.getOps<exec::EntryOp>();
  if (entries.empty() || !planned->hasAttr(attributes::kShared))
    return;
  const Work work(*entries.begin());
  const auto bytes = [&](StringRef name) { return getInteger(planned, name); };
  const int64_t logitTurns = work.turns.contains(graph::LoopKind::Logits)
                                 ? work.turns.at(graph::LoopKind::Logits)
                                 : 1;
  const int64_t scheduled =
      std::max<int64_t>(bytes(attributes::kChunked) - runningBytes, 0);
  const int64_t offloaded = std::min(bytes(attributes::kHost), scheduled);
  const int64_t variables = bytes(attributes::kHostPersistent);
  savings.push_back(
      {"sharing", bytes(attributes::kUnoptimized) - bytes(attributes::kShared),
       "of values never live together"});
  savings.push_back(
      {"chunking",
       bytes(attributes::kShared) - bytes(attributes::kChunked) +
           work.wholeLogits - work.wholeLogits / logitTurns,
       work.describeChunks(),
       std::max(0.0, getSeconds(planned, attributes::kChunkedTime) -
                         getSeconds(planned, attributes::kSharedTime))});
  savings.push_back({"offload", offloaded,
                     concat(describeBytes(variables), " of weights and state, ",
                            describeBytes(bytes(attributes::kHost) - variables),
                            " of activations"),
                     std::max(0.0, getSeconds(planned, attributes::kStepTime) -
                                       work.computing)});
  const bool recomputes = work.recomputing > 0;
  savings.push_back({recomputes ? "recomputation" : "order",
                     scheduled - offloaded,
                     recomputes ? "of values that are computed again"
                                : "of values that are computed later",
                     work.recomputing});
}

std::string describeCount(int64_t count) {
  if (count < 100'000)
    return concat(count);
  return concat(std::fixed, std::setprecision(1),
                static_cast<double>(count) / 1e6, "M");
}

} // namespace

int64_t measureQuantizationSaving(ModuleOp planned) {
  return Census(planned).savedByQuantization();
}

std::vector<Saving> listSavings(ModuleOp planned, int64_t runningBytes) {
  constexpr int64_t kAdamBytes = 2 * sizeof(float);
  const Census census(planned);
  std::vector<Saving> savings = {
      {census.adapters.values > 0 ? "lora" : "freezing",
       measureFreezingSaving(census),
       concat(describeCount(census.trained.values), " values trained, ",
              describeCount(census.frozen.values), " frozen")},
      {"quantization", census.savedByQuantization(),
       concat(describeCount(census.quantized.values), " values in ",
              describeBytes(census.quantized.bytes),
              "; the other frozen weights take ",
              describeBytes(census.frozen.bytes - census.quantized.bytes))},
      {"adamw8bit",
       census.state.bytes > 0
           ? kAdamBytes * census.trained.values - census.state.bytes
           : 0,
       "of optimizer state"},
      {"sharding", census.onOtherRanks,
       "of weights and state, on the other GPUs"}};
  addLosslessSavings(planned, runningBytes, savings);
  std::erase_if(savings,
                [](const Saving &saving) { return saving.bytes <= 0; });
  return savings;
}

} // namespace memopt
