#include "train/Predictions.h"

#include "kernels/Contract.h"
#include "weights/Safetensors.h"

#include <utility>

namespace memopt {

PredictionWriter::PredictionWriter(Backend &backend, const Entry &entry,
                                   int64_t batchRows, int64_t allRows,
                                   const std::filesystem::path &path)
    : backend(backend), entry(entry), batchRows(batchRows),
      own(entry.outputs.size()), waiting(entry.outputs.size()) {
  if (backend.peers().rank() > 0)
    return;
  std::vector<TensorHeader> headers;
  for (const auto &port : entry.outputs) {
    std::vector<int64_t> shape = port->view->shape;
    if (hasRows(*port))
      shape[0] = allRows;
    else if (batchRows > 0)
      shape.insert(shape.begin(), ceilDiv(allRows, batchRows));
    headers.push_back({port->name, port->view->dtype, shape});
  }
  const std::string header = makeSafetensorsHeader(headers, {});
  file.emplace(path).write(header.data(), header.size());
}

bool PredictionWriter::hasRows(const Port &port) const {
  const std::vector<int64_t> &shape = port.view->shape;
  return backend.peers().count() > 1 ? port.split
                                     : !shape.empty() && shape[0] == batchRows;
}

void PredictionWriter::startBatch(int64_t rows) {
  missing.clear();
  wanted.clear();
  for (const auto &port : entry.outputs) {
    const int64_t size = missing.emplace_back(bytesOf(*port->view));
    wanted.push_back(hasRows(*port) ? size / port->view->shape.at(0) * rows
                                    : size);
  }
}

void PredictionWriter::takePart(const Step &step) {
  const View &part = *step.launch->inputs[0];
  take(integerAttribute(*step.launch, "port"),
       backend.addressOf(entry, part, step.turn), bytesOf(part));
}

void PredictionWriter::finishBatch() {
  for (size_t index = 0; index < entry.outputs.size(); ++index) {
    const Port &port = *entry.outputs[index];
    if (!port.streamed)
      take(index, backend.addressOf(entry, *port.view), bytesOf(*port.view));
    if (missing[index] > 0)
      fail("the program is corrupt: it gives only a part of '", port.name, "'");
    if (port.split)
      keep(index, backend.peers().gather(std::exchange(own[index], {})));
  }
}

void PredictionWriter::take(size_t port, Address from, int64_t size) {
  std::vector<std::byte> bytes(std::min(size, missing[port]));
  missing[port] -= std::ssize(bytes);
  if (!bytes.empty())
    backend.read(from, bytes);
  if (entry.outputs[port]->split)
    own[port].insert(own[port].end(), bytes.begin(), bytes.end());
  else
    keep(port, bytes);
}

void PredictionWriter::keep(size_t port, std::span<const std::byte> bytes) {
  bytes = bytes.first(std::min(std::ssize(bytes), wanted[port]));
  wanted[port] -= std::ssize(bytes);
  if (file && port == 0)
    file->write(bytes.data(), bytes.size());
  else if (file)
    waiting[port].insert(waiting[port].end(), bytes.begin(), bytes.end());
}

void PredictionWriter::commit() {
  if (file) {
    for (const auto &bytes : waiting)
      file->write(bytes.data(), bytes.size());
    file->commit();
  }
  backend.peers().waitForAll();
}

} // namespace memopt
