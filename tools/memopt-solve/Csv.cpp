#include "Csv.h"

#include "base/Error.h"
#include "base/Files.h"

#include <algorithm>

namespace memopt::solve {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view trimSpaces(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == std::string_view::npos)
    return {};
  return text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

/// The length of the first field of `text`, or npos if its quote never closes.
size_t measureField(std::string_view text) {
  size_t position = text.find_first_not_of(" \t");
  // An escaped quote reads as one quoted part that ends and one that starts.
  while (position < text.size() && text[position] == '"') {
    position = text.find('"', position + 1);
    if (position == std::string_view::npos)
      return position;
    ++position;
  }
  return std::min(text.find_first_of(",\r\n", position), text.size());
}

bool skip(std::string_view &text, std::string_view prefix) {
  if (!text.starts_with(prefix))
    return false;
  text.remove_prefix(prefix.size());
  return true;
}

} // namespace

std::vector<CsvRow> readCsv(const std::filesystem::path &path) {
  const MappedFile file(path);
  std::string_view text = file.text();
  skip(text, kByteOrderMark);

  std::vector<CsvRow> rows;
  for (int64_t line = 1; !text.empty(); ++line) {
    CsvRow row{line, {}};
    do {
      const size_t length = measureField(text);
      if (length == std::string_view::npos)
        fail(path.string(), ":", line, ": a quote is never closed");
      row.fields.emplace_back(text.substr(0, length));
      line += std::ranges::count(row.fields.back(), '\n');
      text.remove_prefix(length);
    } while (skip(text, ","));
    skip(text, "\r");
    skip(text, "\n");
    if (row.fields.size() > 1 || !trimSpaces(row.fields[0]).empty())
      rows.push_back(std::move(row));
  }
  return rows;
}

std::string_view trimField(std::string_view field) {
  field = trimSpaces(field);
  if (field.size() >= 2 && field.front() == '"' && field.back() == '"')
    return trimSpaces(field.substr(1, field.size() - 2));
  return field;
}

} // namespace memopt::solve
