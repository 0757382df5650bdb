#ifndef MEMOPT_SUPPORT_MODULE_H
#define MEMOPT_SUPPORT_MODULE_H

#include "mlir/IR/BuiltinOps.h"

namespace memopt {

/// The version of the dialects' text. A module without one has version 1.
constexpr int64_t kModuleVersion = 2;

/// Attributes of the module, except the last.
namespace attributes {
constexpr llvm::StringLiteral kVersion = "memopt.version";
constexpr llvm::StringLiteral kTarget = "memopt.target";
/// The planning options, as they would be typed.
constexpr llvm::StringLiteral kOptions = "memopt.options";
/// Where transformers loaded the model from, and its config.json.
constexpr llvm::StringLiteral kModelName = "memopt.model_name";
constexpr llvm::StringLiteral kModelConfig = "memopt.model_config";
/// What a wrapper module put before the names of the model's weights.
constexpr llvm::StringLiteral kPrefix = "memopt.prefix";
/// 1 if the model came as StableHLO, and so follows JAX's conventions.
constexpr llvm::StringLiteral kStableHlo = "memopt.stablehlo";
/// The processes that run the module together, and what they shard.
constexpr llvm::StringLiteral kRanks = "memopt.ranks";
constexpr llvm::StringLiteral kSharding = "memopt.sharding";
/// The outputs of which each rank gives its own rows.
constexpr llvm::StringLiteral kSplitOutputs = "memopt.split_outputs";
/// See RowPacking.
constexpr llvm::StringLiteral kPacking = "memopt.packing";
/// What planning has to tell the user, in the report.
constexpr llvm::StringLiteral kNotes = "memopt.notes";
constexpr llvm::StringLiteral kBudget = "memopt.budget_bytes";
constexpr llvm::StringLiteral kArena = "memopt.arena_bytes";
/// Room after the arena, into which the next batch is uploaded during a step.
constexpr llvm::StringLiteral kInbox = "memopt.inbox_bytes";
/// What the driver may take so that kernels run side by side; without it, they
/// run in a row.
constexpr llvm::StringLiteral kBranches = "memopt.branch_bytes";
constexpr llvm::StringLiteral kPersistent = "memopt.persistent_bytes";
constexpr llvm::StringLiteral kHost = "memopt.host_bytes";
constexpr llvm::StringLiteral kHostPersistent = "memopt.host_persistent_bytes";
/// The start of that, whose variables are the same in every step and rank.
constexpr llvm::StringLiteral kHostFrozen = "memopt.host_frozen_bytes";
/// The frozen weights there, which are fetched for each use.
constexpr llvm::StringLiteral kStreamed = "memopt.streamed_bytes";
/// 1 if variables on the host cannot be pinned, and 2 if nothing there can.
constexpr llvm::StringLiteral kStaged = "memopt.staged";
/// 1 if a step launches its kernels itself, and so has no CUDA graph.
constexpr llvm::StringLiteral kDirect = "memopt.direct";
/// The peak and the time as planning adds its levers: with none, with buffers
/// shared, with chunks too, and in the end.
constexpr llvm::StringLiteral kUnoptimized = "memopt.unoptimized_bytes";
constexpr llvm::StringLiteral kShared = "memopt.shared_bytes";
constexpr llvm::StringLiteral kSharedTime = "memopt.shared_nanoseconds";
constexpr llvm::StringLiteral kChunked = "memopt.chunked_bytes";
constexpr llvm::StringLiteral kChunkedTime = "memopt.chunked_nanoseconds";
constexpr llvm::StringLiteral kStepTime = "memopt.step_nanoseconds";
/// The part of that in which kernels wait for copies to or from the host.
constexpr llvm::StringLiteral kLinkWait = "memopt.link_wait_nanoseconds";
/// Marks a kernel that repeats an earlier one.
constexpr llvm::StringLiteral kRecomputed = "memopt.recomputed";
} // namespace attributes

/// 0 where the attribute is absent.
int64_t getInteger(mlir::Operation *op, llvm::StringRef name);
void setInteger(mlir::Operation *op, llvm::StringRef name, int64_t value);

/// Of an attribute that counts nanoseconds.
double getSeconds(mlir::Operation *op, llvm::StringRef name);

/// "" where the attribute is absent.
llvm::StringRef getText(mlir::Operation *op, llvm::StringRef name);
void setText(mlir::Operation *op, llvm::StringRef name, llvm::StringRef text);

llvm::SmallVector<llvm::StringRef> getTexts(mlir::Operation *op,
                                            llvm::StringRef name);
void appendText(mlir::Operation *op, llvm::StringRef name,
                llvm::StringRef text);

/// Of the module that an op is or lies in; at least 1.
int64_t ranksOf(mlir::Operation *op);

/// The name of the part of the model that an op came from, or "".
llvm::StringRef labelOf(mlir::Operation *op);

} // namespace memopt

#endif
