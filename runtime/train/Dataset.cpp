#include "train/Dataset.h"

#include "base/Error.h"
#include "base/Random.h"
#include "format/Packing.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>

namespace memopt {

static std::atomic<uint64_t> opened;

static std::string
describeEnds(const std::map<std::string, StoredTensor> &tensors) {
  std::string ends;
  for (const auto &[name, tensor] : tensors)
    ends += concat(describeShape(tensor.shape), fingerprintOf(tensor.data));
  return ends;
}

static int64_t countRows(const std::map<std::string, StoredTensor> &tensors) {
  for (const auto &[name, tensor] : tensors)
    if (!tensor.shape.empty())
      return tensor.shape[0];
  return 0;
}

void shuffleRows(uint64_t seed, int64_t epoch, std::span<int64_t> order) {
  const uint64_t key = mixBits(mixBits(~seed) + epoch);
  std::iota(order.begin(), order.end(), 0);
  // std::shuffle differs between libraries, and a resumed run must not.
  for (size_t left = order.size(); left > 1; --left)
    std::swap(order[left - 1], order[mixBits(key + left) % left]);
}

bool canIgnoreRows(const Entry &entry) {
  return std::ranges::any_of(
      entry.inputs, [](const auto &port) { return port->ignored.has_value(); });
}

Dataset::Dataset(const std::filesystem::path &path)
    : label(concat(path)), serial(++opened) {
  const SafetensorsFile &mapped = file.emplace(path);
  tensors = mapped.tensors();
  ends = describeEnds(tensors);
  changed = mapped.mapping().changeStamp();
  rowCount = countRows(tensors);
}

Dataset::Dataset(std::span<const HostTensor> given)
    : label("the data"), serial(++opened) {
  for (const auto &[name, dtype, shape, data] : given)
    require(tensors
                .try_emplace(name,
                             StoredTensor{{name, dtype, shape}, nullptr, data})
                .second,
            label, " has two tensors '", name, "'");
  ends = describeEnds(tensors);
  rowCount = countRows(tensors);
}

const StoredTensor *Dataset::find(const std::string &name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

/// A newer time alone is no fault: people touch files to keep them on scratch
/// disks.
void Dataset::noticeChanges() {
  if (!file)
    return;
  file->mapping().checkSize();
  const int64_t time = file->mapping().changeStamp();
  if (time == changed)
    return;
  if (describeEnds(tensors) != ends)
    fail(label, " was written anew while it was in use");
  changed = time;
  checked.clear();
}

bool Dataset::isOneBatchOf(const Entry &entry) const {
  return std::ranges::all_of(entry.inputs, [&](const auto &port) {
    const StoredTensor *tensor = find(port->name);
    return tensor && tensor->shape == port->view->shape;
  });
}

void Dataset::checkRows(const Entry &entry) {
  const StoredTensor *first = nullptr;
  for (const auto &[name, tensor] : tensors) {
    if (tensor.shape.empty())
      continue;
    first = first ? first : &tensor;
    if (tensor.shape[0] != first->shape[0])
      fail(label, " has ", first->shape[0], " rows of '", first->name, "' and ",
           tensor.shape[0], " rows of '", name, "'");
  }
  if (rowCount == 0)
    fail(label, " has no rows");
  check(entry);
}

void Dataset::check(const Entry &entry) {
  noticeChanges();
  for (const auto &port : entry.inputs) {
    const std::string demands =
        concat(port->name, describeShape(port->view->shape), port->limit, " ",
               nameOf(port->view->dtype), port->ignored.value_or(0), " ",
               port->most_nonzero);
    if (checked.contains(demands) || packing::isLayoutInput(port->name))
      continue;
    checkShape(*port);
    checkValues(*port);
    checkMarks(*port);
    checked.insert(demands);
  }
}

void Dataset::checkShape(const Port &port) const {
  const StoredTensor *tensor = find(port.name);
  if (!tensor) {
    std::string present;
    for (const auto &[name, stored] : tensors)
      present += concat(present.empty() ? "'" : ", '", name, "'");
    fail(label, " has no tensor '", port.name,
         "', which the model reads; it has ", present);
  }
  const auto rowOf = [](const std::vector<int64_t> &shape) {
    return std::span(shape).subspan(shape.empty() ? 0 : 1);
  };
  const std::vector<int64_t> &needed = port.view->shape;
  if (tensor->shape.size() != needed.size() ||
      !std::ranges::equal(rowOf(tensor->shape), rowOf(needed)))
    fail(label, ": a row of '", port.name, "' has shape ",
         describeShape(rowOf(tensor->shape)),
         ", and the program was compiled for ", describeShape(rowOf(needed)),
         "; pad or cut the rows, or export the model at their size");
  if (isFloat(tensor->dtype) && !isFloat(port.view->dtype))
    fail(label, ": '", port.name, "' has type ", nameOf(tensor->dtype),
         ", and the model takes ", nameOf(port.view->dtype));
}

void Dataset::checkValues(const Port &port) const {
  const StoredTensor &tensor = *find(port.name);
  const DType needed = port.view->dtype;
  const bool narrows = needed != DType::Bool && !isFloat(needed) &&
                       needed != tensor.dtype && sizeOf(needed) < 8;
  if ((port.limit == 0 && !narrows) || tensor.shape.empty())
    return;
  const int64_t half = narrows ? int64_t{1} << (8 * sizeOf(needed) - 1) : 0;
  const bool fromZero = port.limit > 0 || isUnsigned(needed);
  const int64_t lowest = fromZero ? 0 : -half;
  const int64_t limit = port.limit > 0 ? port.limit : lowest + 2 * half;

  const int64_t rows = tensor.shape[0];
  std::vector<int64_t> values(countElements(tensor.shape) / rows);
  const int64_t rowBytes = std::ssize(tensor.data) / rows;
  for (int64_t row = 0; row < rows; ++row) {
    convert(tensor.data.data() + row * rowBytes, tensor.dtype, 1, values.data(),
            DType::I64, std::ssize(values));
    for (const int64_t value : values)
      if ((value < lowest || value >= limit) && port.ignored != value)
        fail(label, ": row ", row, " of '", port.name, "' holds ", value,
             ", and the model takes ", lowest, " to ", limit - 1);
  }
}

void Dataset::checkMarks(const Port &port) const {
  if (port.most_nonzero < 0)
    return;
  const StoredTensor &tensor = *find(port.name);
  const int64_t rows = tensor.shape.empty() ? 1 : tensor.shape[0];
  std::vector<float> values(countElements(tensor.shape) / rows);
  const int64_t rowBytes = std::ssize(tensor.data) / rows;
  for (int64_t row = 0; row < rows; ++row) {
    convert(tensor.data.data() + row * rowBytes, tensor.dtype, 1, values.data(),
            DType::F32, std::ssize(values));
    const int64_t marks = std::ssize(values) - std::ranges::count(values, 0.0F);
    if (marks > port.most_nonzero)
      fail(label, ": row ", row, " of '", port.name, "' marks ", marks,
           " tokens, and the program takes ", port.most_nonzero,
           "; export the model with global_tokens=", marks, " or more");
  }
}

std::span<const int64_t>
Dataset::selectRows(int64_t step, int64_t batchRows,
                    std::optional<uint64_t> shuffleSeed) {
  const int64_t stepsPerEpoch = ceilDiv(rowCount, batchRows);
  decltype(orderKey) key;
  if (shuffleSeed)
    key.emplace(*shuffleSeed, step / stepsPerEpoch);
  if (order.empty() || key != orderKey) {
    orderKey = key;
    order.resize(rowCount);
    if (key)
      shuffleRows(key->first, key->second, order);
    else
      std::iota(order.begin(), order.end(), 0);
  }
  const int64_t first = step % stepsPerEpoch * batchRows;
  return std::span(order).subspan(first, std::min(batchRows, rowCount - first));
}

std::vector<int64_t>
Dataset::lengthsOf(std::span<const int64_t> selected) const {
  const StoredTensor *tensor = find("memopt.length");
  if (!tensor)
    return {};
  if (tensor->shape.size() != 1 || isFloat(tensor->dtype))
    fail(label, ": 'memopt.length' must have one integer for each row");
  std::vector<int64_t> lengths;
  for (const int64_t row : selected)
    convert(tensor->data.data() + row * sizeOf(tensor->dtype), tensor->dtype, 1,
            &lengths.emplace_back(), DType::I64, 1);
  return lengths;
}

namespace {

/// Where the rows of one rank's batch lie in a stored tensor.
struct BatchRows {
  BatchRows(const StoredTensor &tensor, const View &view,
            std::span<const int64_t> selected, int64_t rank)
      : tensor(tensor), selected(selected),
        count(view.shape.empty() ? 1 : view.shape[0]),
        width(countElements(view.shape) / count), first(rank * count),
        stride(view.shape.empty() ? 0
                                  : std::ssize(tensor.data) / tensor.shape[0]) {
  }

  const std::byte *at(int64_t row) const {
    return tensor.data.data() +
           selected[(first + row) % selected.size()] * stride;
  }
  bool isFiller(int64_t row) const {
    return first + row >= std::ssize(selected);
  }

  const StoredTensor &tensor;
  std::span<const int64_t> selected;
  int64_t count;
  int64_t width;
  int64_t first;
  int64_t stride;
};

/// The copy must end before the running step does. The threads are few, since
/// every rank of a machine copies at once.
int64_t countCopyingThreads(int64_t bytes) {
  constexpr int64_t kLeastBytesEach = 4 * kMiB;
  constexpr int64_t kMost = 4;
  return std::clamp<int64_t>(bytes / kLeastBytesEach, 1, kMost);
}

} // namespace

void Dataset::gatherInto(const Port &port, std::span<const int64_t> selected,
                         int64_t rank, std::span<std::byte> batch) const {
  const DType type = port.view->dtype;
  const BatchRows rows(*find(port.name), *port.view, selected, rank);
  const int64_t threads = countCopyingThreads(bytesOf(*port.view));
  const auto copyShare = [&](int64_t share) {
    for (int64_t row = share; row < rows.count; row += threads) {
      std::byte *to = batch.data() + row * rows.width * sizeOf(type);
      if (const std::optional<int64_t> ignored = port.ignored;
          ignored && rows.isFiller(row))
        convert(&*ignored, DType::I64, 0, to, type, rows.width);
      else
        convert(rows.at(row), rows.tensor.dtype, 1, to, type, rows.width);
    }
  };
  std::vector<std::future<void>> helpers;
  // A share whose thread cannot start is copied when its result is asked for.
  for (int64_t share = 1; share < threads; ++share)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred,
                                 copyShare, share));
  copyShare(0);
  for (std::future<void> &helper : helpers)
    helper.get();
}

void Dataset::gather(const Port &port, std::span<const int64_t> selected,
                     int64_t rank, const PieceWriter &write) const {
  constexpr int64_t kLargeRowBytes = int64_t{64} << 10;
  const DType type = port.view->dtype;
  const BatchRows rows(*find(port.name), *port.view, selected, rank);
  const int64_t rowBytes = rows.width * sizeOf(type);
  // Rows as large as images go straight from the file, with no copy between.
  if (rowBytes >= kLargeRowBytes && rows.tensor.dtype == type &&
      type != DType::Bool && !port.ignored) {
    for (int64_t row = 0; row < rows.count; ++row)
      write(row * rowBytes, std::span(rows.at(row), rowBytes));
    return;
  }
  std::vector<std::byte> batch(bytesOf(*port.view));
  gatherInto(port, selected, rank, batch);
  write(0, batch);
}

std::vector<std::byte> Dataset::readWhole(const Port &port) const {
  const StoredTensor &tensor = *find(port.name);
  std::vector<std::byte> bytes(bytesOf(*port.view));
  convert(tensor.data.data(), tensor.dtype, 1, bytes.data(), port.view->dtype,
          countElements(tensor.shape));
  return bytes;
}

} // namespace memopt
