#ifndef MEMOPT_MEMOPT_SOLVE_REMAT_H
#define MEMOPT_MEMOPT_SOLVE_REMAT_H

#include <filesystem>

namespace memopt::solve {

/// Reads a JSON list of nodes {size, cost, inputs}, and writes the cheapest
/// order found whose peak is at most a fraction of the given order's. Throws
/// DoesNotFit if there is none.
void scheduleFile(const std::filesystem::path &input, double fraction,
                  const std::filesystem::path &output);

} // namespace memopt::solve

#endif
