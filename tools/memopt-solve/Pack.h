#ifndef MEMOPT_SOLVE_PACK_H
#define MEMOPT_SOLVE_PACK_H

#include <cstdint>
#include <filesystem>
#include <optional>

namespace memopt::solve {

/// Reads a CSV file with the columns id, lower, upper and size, and writes its
/// rows with a column `offset`. Reports the size on standard error.
///
/// With a capacity, stops at the first packing that fits, or throws DoesNotFit
/// and writes nothing. Without one, searches a few seconds for the smallest.
void packFile(const std::filesystem::path &input,
              std::optional<int64_t> capacity,
              const std::filesystem::path &output);

} // namespace memopt::solve

#endif
