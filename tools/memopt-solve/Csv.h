#ifndef MEMOPT_SOLVE_CSV_H
#define MEMOPT_SOLVE_CSV_H

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace memopt::solve {

struct CsvRow {
  /// The line of the file on which the row starts, from 1.
  int64_t line = 0;
  /// As written, with quotes and spaces, so that they can be written back.
  std::vector<std::string> fields;
};

/// Reads RFC 4180 with any line ending. Skips a byte order mark and blank
/// lines.
std::vector<CsvRow> readCsv(const std::filesystem::path &path);

/// A field without the spaces and quotes around it.
std::string_view trimField(std::string_view field);

} // namespace memopt::solve

#endif
