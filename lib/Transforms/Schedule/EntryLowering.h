#ifndef MEMOPT_TRANSFORMS_SCHEDULE_ENTRYLOWERING_H
#define MEMOPT_TRANSFORMS_SCHEDULE_ENTRYLOWERING_H

#include "memopt/Analysis/Storage.h"

namespace memopt {

/// The offsets in the arena of an entry's transient values and workspaces.
struct Places {
  llvm::DenseMap<mlir::Value, int64_t> values;
  llvm::DenseMap<mlir::Operation *, int64_t> workspaces;
};

/// Replaces a fused Graph entry with an Exec entry.
void lowerEntry(graph::EntryOp entry, const PersistentRegion &persistent,
                const Places &places, const Target &target);

} // namespace memopt

#endif
