#include "memopt/Analysis/Savings.h"

#include "format/Error.h"
#include "format/Program.h"
#include "memopt/Analysis/Storage.h"
#include "memopt/Dialect/Exec/Ops.h"

using namespace mlir;

namespace memopt {
namespace {

using graph::VariableOp;
using graph::VariableRole;

struct Tally {
  void add(VariableOp variable) {
    values += variable.countValues();
    bytes += bytesOf(variable.getType());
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
    }
    planned.walk([&](exec::LaunchOp launch) {
      if (launch.getKernel() == "dequantize" && !launch.getOutputs().empty())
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

/// The largest buffer of a training loop would be whole.
int64_t measureChunkingSaving(ModuleOp planned) {
  int64_t most = 0;
  for (exec::EntryOp entry : planned.getOps<exec::EntryOp>())
    if (entry.getSymName() == StringRef(entries::kTrain))
      for (exec::LoopOp loop : entry.getOps<exec::LoopOp>())
        for (exec::BufferOp buffer : loop.getOps<exec::BufferOp>())
          if (buffer.getCategory() == exec::categories::kActivations)
            most = std::max(most, (loop.getCount() - 1) * buffer.getSize());
  return most;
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

std::vector<Saving> listSavings(ModuleOp planned) {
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
      {"chunking", measureChunkingSaving(planned), "of logits"}};
  std::erase_if(savings,
                [](const Saving &saving) { return saving.bytes <= 0; });
  return savings;
}

} // namespace memopt
