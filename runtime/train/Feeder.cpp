#include "train/Feeder.h"

#include "format/Packing.h"
#include "train/PackedRows.h"

#include <algorithm>

namespace memopt {

int64_t Feeder::rankOf(const Entry &entry) const {
  return packing::packs(entry) ? 0 : backend.peers().rank();
}

Usage Feeder::feed(const Entry &entry, const Dataset &dataset,
                   std::span<const int64_t> rows) {
  const bool isPrepared = prepared.entry == &entry &&
                          prepared.dataset == dataset.identity() &&
                          std::ranges::equal(prepared.rows, rows);
  std::optional<PackedRows> packed;
  if (packing::packs(entry))
    packed.emplace(program, entry, dataset, rows, backend.peers().rank());
  int64_t start = 0;
  for (const auto &port : entry.inputs) {
    Address input = backend.addressOf(entry, *port->view);
    if (packed && packing::isLayoutInput(port->name)) {
      backend.write(input, packed->getInput(port->name));
    } else if (isPrepared) {
      backend.batchChannel()->deliver(input, start, bytesOf(*port->view));
      start += bytesOf(*port->view);
    } else {
      dataset.gather(*port, rows, rankOf(entry),
                     [&](int64_t offset, auto piece) {
                       backend.write(input + offset, piece);
                     });
    }
  }
  return packed ? packed->usage : Usage();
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
    if (packing::isLayoutInput(port->name))
      continue;
    dataset.gatherInto(*port, rows, rankOf(entry), room);
    room = room.subspan(bytesOf(*port->view));
  }
  channel->send();
  prepared = {&entry, dataset.identity(), {rows.begin(), rows.end()}};
}

} // namespace memopt
