#ifndef MEMOPT_DRIVER_PIPELINE_H
#define MEMOPT_DRIVER_PIPELINE_H

#include "memopt/Analysis/Storage.h"
#include "memopt/Support/Sharding.h"
#include "memopt/Transforms/Passes.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace memopt {

struct PlanOptions {
  /// As typed: a size or "min". Empty plans for speed in the target's memory.
  std::string budget;
  std::string target;
  std::string precision;
  std::string optimizer = "adamw";
  std::string loss;
  bool clip = true;
  std::vector<std::string> train;
  std::vector<std::string> freeze;
  /// Absent for no adapters. Without an alpha, their scale is 1.
  std::optional<int64_t> loraRank;
  std::optional<double> loraAlpha;
  double loraDropout = 0;
  std::vector<std::string> loraTargets;
  std::string quantize = "none";
  bool doubleQuant = true;
  std::vector<std::string> noQuantize;
  /// As typed: a size or 0. Empty takes the target's figure.
  std::string hostBudget;
  /// Only the forward pass, which needs no loss and no parameter.
  bool predictOnly = false;
  int64_t gpus = 1;
  /// The lengths of some typical rows. With any, rows lie end to end.
  std::vector<int64_t> rowLengths;
  /// In a batch; 0 if every row may be as long as the inputs.
  int64_t mostTokens = 0;
  /// Of the tokens, those that have a label.
  double labelShare = 1;
  /// An import of one row's forward pass, from which the entries that generate
  /// are derived; or null. They decode at most that many rows at once.
  mlir::ModuleOp generator;
  int64_t generatedRows = 8;
  /// These are absent where planning chooses.
  std::optional<Sharding> sharding;
  std::optional<OffloadVariablesOptions> offload;
  /// Whether frozen weights may live on the host.
  bool streams = true;
  /// Whether the plan may spend the room that it leaves on small gains.
  bool spendsRoom = true;
};

/// What planning varies until a plan fits.
struct PlanChoices {
  /// The most rows of logits that exist at once.
  int64_t logitRows = 1024;
  int64_t microBatches = 1;
  /// Without slots where rows are padded.
  PackRowsOptions packing;
  /// The most parts of a layer's rows, groups of heads, and parts of the output
  /// head.
  int64_t rowParts = 1;
  int64_t headParts = 1;
  int64_t classParts = 1;
  /// Whether loops over rows hold all the work between two attentions, and
  /// whether they pass values on by way of the host.
  bool spans = false;
  bool spillsParts = false;
  /// What --quantize=auto must save.
  int64_t quantizationSaving = 0;
  Sharding sharding = Sharding::Replicated;
  /// Whether there is host memory to offload to.
  bool offloads = false;
  /// Whether trained weights are kept in 16 bits too.
  bool keepsRounded = false;
};

/// The options that change the training, as they would be typed.
std::string describeOptions(const PlanOptions &options);

/// Reads "16GiB", "16 GB", "1.5g" or a number of bytes. A lone letter is a
/// power of 1024. Throws Error.
int64_t parseSize(llvm::StringRef text, int64_t least = 1);

void addAdaptPhase(mlir::OpPassManager &passes, const PlanOptions &options);
void addRaisePhase(mlir::OpPassManager &passes);
void addFusePhase(mlir::OpPassManager &passes);

/// The passes that no choice changes: the phases `adapt` and `raise`, and the
/// start of `train`.
void addAdaptingPasses(mlir::OpPassManager &passes, const PlanOptions &options);

/// The rest of `train`, and the phases `split` and `fuse`.
void addTrainingPasses(mlir::OpPassManager &passes, const PlanOptions &options,
                       const PlanChoices &choices = {});

/// The phase `schedule`, which a search repeats up to the placing of buffers.
void addSchedulingPasses(mlir::OpPassManager &passes,
                         const OffloadVariablesOptions &offload,
                         const ScheduleKernelsOptions &limits);
void addPlacingPasses(mlir::OpPassManager &passes, int64_t spareBytes = 0);

/// Gives a kernel to each op, and operands that it can read.
void addLayoutPasses(mlir::OpPassManager &passes);

bool isPlanned(mlir::ModuleOp module);

/// Plans an imported model. Throws DoesNotFit, naming the smallest budget that
/// does. Returns null after a pass has reported an error. `shorter` are
/// imports of the same model at other lengths, which become buckets.
mlir::OwningOpRef<mlir::ModuleOp>
plan(mlir::ModuleOp imported, const PlanOptions &options,
     llvm::ArrayRef<mlir::ModuleOp> shorter = {});

/// Quick plans of an imported model, from the smallest budget to one at which
/// nothing more is gained.
std::vector<Footprint> sweepBudgets(mlir::ModuleOp imported,
                                    const PlanOptions &options,
                                    int64_t quantizationSaving);

} // namespace memopt

#endif
