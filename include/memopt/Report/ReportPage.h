#ifndef MEMOPT_REPORT_REPORTPAGE_H
#define MEMOPT_REPORT_REPORTPAGE_H

#include "memopt/Analysis/Storage.h"

namespace memopt {

/// Writes the report of a planned module as one HTML page that needs no other
/// file. `sweep` has the plans at other budgets, and may be empty.
void printReportPage(mlir::ModuleOp planned, llvm::ArrayRef<Footprint> sweep,
                     llvm::raw_ostream &out);

} // namespace memopt

#endif
