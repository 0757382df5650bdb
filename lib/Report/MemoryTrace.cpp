#include "memopt/Report/MemoryTrace.h"

#include "format/Program.h"
#include "memopt/Analysis/Storage.h"

#include <map>

using namespace mlir;

namespace memopt {

MemoryTrace::MemoryTrace(exec::EntryOp entry) {
  DenseMap<Operation *, size_t> spanOf;
  // A buffer from outside a loop lasts through all of it.
  DenseMap<Operation *, SmallVector<size_t>> usedByLoop;
  std::map<int64_t, size_t> latestAt;
  entry.walk([&](Operation *op) {
    if (auto buffer = dyn_cast<exec::BufferOp>(op);
        buffer && !buffer.getVariable() && !buffer.getOnHost()) {
      // A result takes the place of the operand that it overwrites.
      spanOf[buffer] = latestAt[buffer.getOffset()] = spans.size();
      spans.push_back({buffer, alignSize(buffer.getSize()), times.size(),
                       times.size() + 1});
    }
    for (const size_t span : usedByLoop.lookup(op))
      spans[span].end = std::max(spans[span].end, times.size());
    if (!isa<exec::LaunchOp, exec::OutputOp>(op))
      return;
    auto launch = dyn_cast<exec::LaunchOp>(op);
    for (const Value view : op->getOperands()) {
      const auto found = spanOf.find(exec::storageOf(view));
      if (found == spanOf.end())
        continue;
      Span &span = spans[found->second];
      const bool isOverwritten =
          latestAt[span.buffer.getOffset()] != found->second;
      span.end =
          std::max(span.end, times.size() + (launch && !isOverwritten ? 1 : 0));
      if (Operation *outer =
              span.buffer->getBlock()->findAncestorOpInBlock(*op);
          outer != op)
        usedByLoop[outer].push_back(found->second);
    }
    if (launch) {
      const double seconds = needsAwait(launch.getKernel())
                                 ? 0
                                 : launch.getSeconds().convertToDouble();
      times.push_back((times.empty() ? 0 : times.back()) +
                      seconds * static_cast<double>(exec::turnsOf(launch)));
    }
  });

  std::vector<int64_t> changes(times.size() + 2);
  for (const Span &span : spans) {
    changes[span.first] += span.bytes;
    changes[span.end] -= span.bytes;
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  peakLaunch = llvm::max_element(changes) - changes.begin();
}

} // namespace memopt
