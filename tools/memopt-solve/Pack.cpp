#include "Pack.h"

#include "Csv.h"
#include "base/Error.h"
#include "base/Files.h"
#include "memopt/Planning/Packing.h"

#include <charconv>
#include <iostream>

namespace memopt::solve {
namespace {

using planning::Interval;
using planning::Packing;

constexpr int64_t kEffortToShrink = 2'000'000;
constexpr int64_t kEffortToFit = 10'000'000;
/// The packer's bound on the sum of all sizes.
constexpr int64_t kTotalLimit = int64_t{1} << 62;
constexpr std::string_view kExpectedHeader =
    "the first row must name the columns id, lower, upper and size";

/// A CSV file of buffers. The first row is its header.
class BufferTable {
public:
  explicit BufferTable(const std::filesystem::path &path)
      : path(path), rows(readCsv(path)) {
    if (rows.empty())
      fail(path.string(), ":1: the file is empty; ", kExpectedHeader);
    offsetColumn = findColumn("offset").value_or(rows[0].fields.size());
  }

  std::vector<Interval> readBuffers() const {
    requireColumn("id");
    const size_t lower = requireColumn("lower");
    const size_t upper = requireColumn("upper");
    const size_t size = requireColumn("size");

    std::vector<Interval> buffers;
    int64_t total = 0;
    for (const CsvRow &row : std::span(rows).subspan(1)) {
      if (row.fields.size() != rows[0].fields.size())
        failAt(row, "the header has ", rows[0].fields.size(),
               " fields, and this row has ", row.fields.size());
      const Interval buffer{readInteger(row, lower), readInteger(row, upper),
                            readInteger(row, size)};
      if (buffer.size < 0)
        failAt(row, "size ", buffer.size, " is negative");
      if (buffer.upper < buffer.lower)
        failAt(row, "upper ", buffer.upper, " is less than lower ",
               buffer.lower);
      if (buffer.size >= kTotalLimit - total)
        failAt(
            row,
            "the sizes up to here overflow: their sum must be less than 2^62");
      total += buffer.size;
      buffers.push_back(buffer);
    }
    return buffers;
  }

  std::string printWith(std::span<const int64_t> offsets) const {
    std::string text;
    for (size_t index = 0; index < rows.size(); ++index) {
      std::vector<std::string> fields = rows[index].fields;
      fields.resize(std::max(fields.size(), offsetColumn + 1));
      fields[offsetColumn] =
          index == 0 ? "offset" : std::to_string(offsets[index - 1]);
      for (const std::string &field : fields)
        text.append(field).push_back(',');
      text.back() = '\n';
    }
    return text;
  }

private:
  template <typename... Parts>
  [[noreturn]] void failAt(const CsvRow &row, const Parts &...parts) const {
    fail(path.string(), ":", row.line, ": ", parts...);
  }

  std::optional<size_t> findColumn(std::string_view name) const {
    std::optional<size_t> found;
    for (size_t column = 0; column < rows[0].fields.size(); ++column) {
      if (trimField(rows[0].fields[column]) != name)
        continue;
      if (found)
        failAt(rows[0], "two columns are named '", name, "'");
      found = column;
    }
    return found;
  }

  size_t requireColumn(std::string_view name) const {
    if (const std::optional<size_t> column = findColumn(name))
      return *column;
    failAt(rows[0], "there is no column '", name, "'; ", kExpectedHeader);
  }

  int64_t readInteger(const CsvRow &row, size_t column) const {
    const std::string_view name = trimField(rows[0].fields[column]);
    const std::string_view text = trimField(row.fields[column]);
    const char *const last = std::to_address(text.end());
    int64_t value = 0;
    const auto [end, error] =
        std::from_chars(std::to_address(text.begin()), last, value);
    if (error == std::errc::invalid_argument || end != last)
      failAt(row, name, " '", text, "' is not an integer");
    if (error == std::errc::result_out_of_range)
      failAt(row, name, " ", text, " does not fit in 64 bits");
    return value;
  }

  std::filesystem::path path;
  std::vector<CsvRow> rows;
  size_t offsetColumn = 0;
};

std::string describeSize(int64_t size, int64_t load) {
  if (size == load)
    return concat(size, " bytes, which is the peak of live bytes");
  const double percent =
      100 * static_cast<double>(size - load) / static_cast<double>(load);
  return concat(size, " bytes, ", size - load, " (", std::fixed,
                std::setprecision(2), percent,
                "%) above the peak of live bytes");
}

} // namespace

void packFile(const std::filesystem::path &input,
              std::optional<int64_t> capacity,
              const std::filesystem::path &output) {
  const BufferTable table(input);
  const std::vector<Interval> buffers = table.readBuffers();
  const int64_t load = planning::measureLoad(buffers);
  if (capacity && *capacity < load)
    throw DoesNotFit(concat(input.string(), " does not fit in ", *capacity,
                            " bytes; the peak of live bytes is ", load));

  const Packing packing =
      planning::packWithin(buffers, capacity.value_or(load),
                           capacity ? kEffortToFit : kEffortToShrink);
  if (capacity && *capacity < packing.size)
    throw DoesNotFit(concat(input.string(), " does not fit in ", *capacity,
                            " bytes; the smallest packing found takes ",
                            describeSize(packing.size, load)));

  writeFile(output, table.printWith(packing.offsets));
  std::cerr << "packed " << buffers.size()
            << (buffers.size() == 1 ? " buffer" : " buffers") << " into "
            << describeSize(packing.size, load) << "\n";
}

} // namespace memopt::solve
