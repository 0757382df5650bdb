#ifndef MEMOPT_DRIVER_PLANSEARCH_H
#define MEMOPT_DRIVER_PLANSEARCH_H

#include "Offloads.h"
#include "memopt/Driver/Pipeline.h"

#include <deque>

namespace memopt {

/// A failure that a pass has explained.
struct PassFailed : std::exception {};

/// More host memory than any machine has.
constexpr int64_t kAnyHostBytes = int64_t{1} << 50;

/// The time that the link takes for what the optimizer updates on the host.
double measureUpdateCopies(mlir::ModuleOp planned, const Target &target);

/// With the option that gives it, rounded up.
std::string describeHostBudget(int64_t bytes);

/// Tries ways to shard and chunk a model and amounts of its variables to
/// offload, each with a quick schedule, and then plans the best of them
/// thoroughly. The ways do not depend on the budget, so a larger one always has
/// all that a smaller one had.
class PlanSearch {
public:
  PlanSearch(mlir::ModuleOp imported, const PlanOptions &options,
             int64_t quantizationSaving);

  /// The fastest plan whose running figure is within a limit, or else the
  /// smallest.
  mlir::OwningOpRef<mlir::ModuleOp> plan(int64_t limit);

  /// What the quick search alone reaches; the same, for a limit of 0, as small
  /// as it gets.
  Footprint estimate(int64_t limit);

  /// About the least host memory with which a plan fits, if any within this
  /// search's budget does.
  std::optional<int64_t> findLeastHost(int64_t limit, int64_t tooFew);

  /// The plan with no lever but the sharing of buffers.
  const Footprint &plainest() { return prepare(0).unscheduled; }

private:
  struct Way {
    PlanChoices choices;
    /// The way with the same sharding that chunks least.
    size_t plain = 0;
    mlir::OwningOpRef<mlir::ModuleOp> fused;
    Footprint unscheduled;
    /// Its slots, and the turns of its loops and recurrences, by which equal
    /// ways are found.
    std::vector<int64_t> turns;
    /// The search has come to it, and has not only prepared it ahead.
    bool isReached = false;

    /// How often a usual step runs through the model.
    double countSweeps() const;
  };
  struct Candidate {
    size_t way = 0;
    Offload offload;
    Footprint footprint{INT64_MAX, HUGE_VAL};
  };
  struct Finished {
    Candidate candidate;
    mlir::OwningOpRef<mlir::ModuleOp> module;
  };

  void build(Way &way) const;
  const Way &prepare(size_t way);
  /// Builds the first few of these ways side by side, unless the first is
  /// built.
  void buildAhead(llvm::ArrayRef<size_t> likely);
  bool repeatsEarlier(size_t way);
  /// What its variables take, however much is offloaded.
  int64_t leastBytes(const Way &way) const;
  /// The most that a rank's arena on the host may take.
  int64_t findHostRoom(int64_t frozenBytes) const;
  int64_t findHostRoom(const Way &way, const Offload &offload) const;
  /// Growing amounts to offload; the last path goes furthest.
  std::vector<std::vector<Offload>> listPaths(const Way &way) const;
  mlir::OwningOpRef<mlir::ModuleOp> schedule(const Candidate &candidate,
                                             int64_t limit, bool quick) const;
  Footprint measureQuickly(const Candidate &candidate, int64_t limit) const;
  void prune(const Way &way, int64_t limit, const Candidate &best,
             std::vector<Offload> &path) const;
  void walk(size_t way, llvm::ArrayRef<Offload> path, int64_t limit,
            Candidate &best) const;
  void tryWay(size_t way, int64_t limit, Candidate &best) const;
  Candidate findFastest(int64_t limit);
  const Candidate &findSmallest();
  int64_t findSpareBytes(const Candidate &candidate, int64_t limit) const;
  /// The same plan with its trained weights kept in 16 bits too, if there is
  /// room and that is faster.
  Candidate keepRounded(const Candidate &chosen, int64_t limit);
  mlir::OwningOpRef<mlir::ModuleOp> finish(const Candidate &candidate,
                                           int64_t limit) const;
  /// Replaces the best plan if this way finishes faster with one of these
  /// amounts of its state on the host.
  void challenge(Finished &best, size_t way, llvm::ArrayRef<int64_t> amounts,
                 int64_t limit) const;
  void tryRivals(Finished &best, int64_t limit) const;
  void noteFasterHost(mlir::ModuleOp planned, const Candidate &chosen,
                      int64_t limit);
  void noteLargerBatch(mlir::ModuleOp planned, const Candidate &chosen) const;

  PlanOptions options;
  mlir::OwningOpRef<mlir::ModuleOp> adapted;
  Target target;
  int64_t hostBudget = 0;
  std::deque<Way> ways;
  std::optional<Candidate> smallest;
};

/// Plans the shorter imports of a planned model, and adds their entries to it.
void addBuckets(mlir::ModuleOp planned, mlir::ModuleOp imported,
                llvm::ArrayRef<mlir::ModuleOp> shorter, PlanOptions options);

} // namespace memopt

#endif
