#include "train/Feeder.h"

#include <algorithm>

namespace memopt {

void Feeder::feed(const Entry &entry, const Dataset &dataset,
                  std::span<const int64_t> rows) {
  const bool isPrepared = prepared.entry == &entry &&
                          prepared.dataset == dataset.identity() &&
                          std::ranges::equal(prepared.rows, rows);
  int64_t start = 0;
  for (const auto &port : entry.inputs) {
    Address input = backend.addressOf(entry, *port->view);
    if (isPrepared) {
      backend.batchChannel()->deliver(input, start, bytesOf(*port->view));
      start += bytesOf(*port->view);
    } else {
      dataset.gather(*port, rows, backend.peers().rank(),
                     [&](int64_t offset, auto piece) {
                       backend.write(input + offset, piece);
                     });
    }
  }
}

void Feeder::prepare(const Entry &entry, const Dataset &dataset,
                     std::span<const int64_t> rows) {
  BatchChannel *channel = backend.batchChannel();
  std::span<std::byte> room =
      channel ? channel->takeRoom() : std::span<std::byte>();
  if (room.empty())
    return;
  prepared = {};
  for (const auto &port : entry.inputs) {
    dataset.gatherInto(*port, rows, backend.peers().rank(), room);
    room = room.subspan(bytesOf(*port->view));
  }
  channel->send();
  prepared = {&entry, dataset.identity(), {rows.begin(), rows.end()}};
}

} // namespace memopt
