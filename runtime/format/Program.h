#ifndef MEMOPT_FORMAT_PROGRAM_H
#define MEMOPT_FORMAT_PROGRAM_H

#include "Program_generated.h"
#include "base/DType.h"

#include <filesystem>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace memopt {

using Program = format::ProgramT;
using Entry = format::EntryT;
using Launch = format::LaunchT;
using LowRank = format::LowRankT;
using Port = format::PortT;
using Variable = format::VariableT;
using View = format::ViewT;
using format::AttributeKind;
using format::Counter;
using format::Role;

constexpr uint32_t kProgramVersion = 2;

/// Every buffer starts at a multiple of this, which cuBLASLt assumes.
constexpr int64_t kAlignment = 256;

/// The driver maps device memory in pages of this size.
constexpr int64_t kPageBytes = int64_t{2} << 20;
int64_t roundToPages(int64_t bytes);

/// Collecting and uploading a smaller batch takes too little time to be worth
/// hiding.
constexpr int64_t kLargeBatchBytes = int64_t{1} << 20;

/// The `buffer` of a view of the sequence 0, 1, 2, ...
constexpr int32_t kSequence = -1;

/// An attention bias at or below this hides its key.
constexpr float kHiddenBias = -1e30F;

/// The launch that hands the host the next part of the streamed output whose
/// position is its attribute `port`. No back end runs it.
constexpr std::string_view kEmit = "emit";

constexpr int64_t kMostRanks = 4096;

/// These launches start a copy of their input, to the host or to the device.
constexpr std::string_view kSpill = "spill";
constexpr std::string_view kFetch = "fetch";
/// These start a collective, which has an output for each input.
constexpr std::string_view kAllReduce = "all_reduce";
constexpr std::string_view kReduceScatter = "reduce_scatter";
constexpr std::string_view kAllGather = "all_gather";
/// Either has ended after the `await` whose inputs are its inputs and outputs.
constexpr std::string_view kAwait = "await";

inline bool isCopy(std::string_view kernel) {
  return kernel == kSpill || kernel == kFetch;
}

inline bool isCollective(std::string_view kernel) {
  return kernel == kAllReduce || kernel == kReduceScatter ||
         kernel == kAllGather;
}

inline bool needsAwait(std::string_view kernel) {
  return isCopy(kernel) || isCollective(kernel);
}

namespace entries {
constexpr std::string_view kTrain = "train";
constexpr std::string_view kEvaluate = "evaluate";
constexpr std::string_view kPredict = "predict";
/// Those of generation, whose ports docs/generation.md describes.
constexpr std::string_view kEncode = "encode";
constexpr std::string_view kPrefill = "prefill";
constexpr std::string_view kDecode = "decode";
constexpr std::string_view kReread = "reread";
constexpr std::string_view kLoss = "loss";
constexpr std::string_view kHits = "hits";
constexpr std::string_view kScored = "scored";

/// A bucket is an entry for rows of which only the start matters.
inline std::string nameBucket(std::string_view entry, int64_t length) {
  return std::string(entry) + "/" + std::to_string(length);
}

/// An entry's name, without the length of a bucket.
inline std::string_view kindOf(std::string_view name) {
  return name.substr(0, name.find('/'));
}
} // namespace entries

/// Whoever writes a trained weight also writes this variable, if there is one.
inline std::string nameRoundedCopy(std::string_view weight) {
  return "rounded/" + std::string(weight);
}

/// The scalars of the control block. A replayed CUDA graph has fixed
/// arguments, so all that changes between steps lives in these.
namespace control {
// Written by the host before a step.
constexpr std::string_view kRandomKey = "control/random_key";
constexpr std::string_view kLearningRate = "control/learning_rate";
constexpr std::string_view kWeightDecay = "control/weight_decay";
// Written when they change. One minus a beta keeps its digits in f32.
constexpr std::string_view kOneMinusBeta1 = "control/one_minus_beta1";
constexpr std::string_view kOneMinusBeta2 = "control/one_minus_beta2";
constexpr std::string_view kEpsilon = "control/epsilon";
constexpr std::string_view kClipNorm = "control/clip_norm";
// Their first values, which are those of the Hugging Face Trainer.
constexpr double kUsualBeta1 = 0.9;
constexpr double kUsualBeta2 = 0.999;
constexpr double kUsualEpsilon = 1e-8;
constexpr double kUsualClipNorm = 1;
// Written by the program.
constexpr std::string_view kLabelCount = "control/label_count";
constexpr std::string_view kGradientNorm = "control/gradient_norm";
constexpr std::string_view kSkip = "control/skip";
constexpr std::string_view kUpdates = "control/updates";
constexpr std::string_view kLossScale = "control/loss_scale";
constexpr std::string_view kFiniteSteps = "control/finite_steps";
} // namespace control

std::string serializeProgram(const Program &program);

/// Parses and verifies a program; `name` stands for it in errors.
Program parseProgram(std::string_view bytes, const std::string &name);
Program loadProgram(const std::filesystem::path &path);

/// What one rank stores of it.
int64_t bytesOf(const Variable &variable);
int64_t bytesOf(const View &view);
/// The elements from a view's first to its last, with those that it skips.
int64_t extentOf(const View &view);
bool isDense(const View &view);

bool isParameter(const Variable &variable);
/// Whether it lies in the start of the host's arena, which ranks share.
bool isInFrozenPart(const Program &program, const Variable &variable);
/// A variable's name, then its aliases.
std::vector<std::string> namesOf(const Variable &variable);
const Variable *findVariable(const Program &program, std::string_view name);
/// For each variable, whether a launch writes it.
std::vector<bool> findWrittenVariables(const Program &program);
bool hasAdapters(const Program &program);
/// The adapter that a variable is a factor of, or null.
const LowRank *findLowRank(const Program &program, const Variable &variable);

/// One run of a launch.
struct Step {
  Launch *launch = nullptr;
  /// Of the innermost loop around it.
  int64_t turn = 0;
  /// The launch's slots that are in use.
  int64_t used = 0;
};

/// The part of one of a launch's sizes that belongs to the slots in use.
inline int64_t shorten(const Launch &launch, int64_t used, int64_t size) {
  return launch.slots > 0 ? size / launch.slots * used : size;
}

/// The slots that a step uses in each micro-batch that it runs. With none
/// listed, it uses all.
struct Usage {
  struct Counts {
    int64_t tokens = 0;
    int64_t labels = 0;
  };

  /// Of a micro-batch.
  int64_t slots = 0;
  std::vector<Counts> counts;
};

/// An entry's launches as they run, with its loops unrolled.
std::vector<Step> stepsOf(const Entry &entry, const Usage &usage = {});
/// Each of an entry's launches once.
std::vector<Launch *> launchesOf(const Entry &entry);
/// The shortest bucket of an entry that takes rows of that length, else itself.
const Entry &findBucket(const Program &program, const Entry &entry,
                        int64_t length);
/// Whether an entry has a streamed output.
bool isStreamed(const Entry &entry);
/// The largest number that divides a view's offset in every turn and rank.
inline int64_t offsetDivisorOf(const View &view) {
  return std::gcd(view.offset, std::gcd(view.step, view.rank_step));
}
/// The elements by which a turn and a rank move a view from its offset.
inline int64_t shiftOf(const View &view, int64_t turn, int64_t rank) {
  return turn * view.step + rank * view.rank_step;
}

/// The inputs, the outputs and the workspace, in that order.
std::vector<const View *> viewsOf(const Launch &launch);

} // namespace memopt

#endif
