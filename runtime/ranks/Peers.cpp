#include "ranks/Peers.h"

#include "base/Error.h"

#include <algorithm>

namespace memopt {

/// Adds each later run of `count` values to the first.
template <typename T>
static void addRuns(Peers::Bytes runs, size_t count) {
  const std::span values(reinterpret_cast<T *>(runs.data()),
                         runs.size() / sizeof(T));
  for (size_t first = count; first < values.size(); first += count)
    for (size_t index = 0; index < count; ++index)
      values[index] += values[first + index];
}

std::vector<std::byte> Peers::gather(ConstBytes part) {
  return {part.begin(), part.end()};
}

void Peers::allGather(ConstBytes part, Bytes whole) {
  std::ranges::copy(gather(part), whole.begin());
  broadcast(whole);
}

void Peers::sum(ConstBytes terms, Bytes sums, DType dtype) {
  std::vector<std::byte> all = gather(terms);
  (dtype == DType::F32 ? addRuns<float>
                       : addRuns<uint64_t>)(all, terms.size() / sizeOf(dtype));
  all.resize(terms.size());
  broadcast(all);
  const size_t first = sums.size() == terms.size() ? 0 : rank() * sums.size();
  std::ranges::copy(std::span(all).subspan(first, sums.size()), sums.begin());
}

bool Peers::any(bool own) {
  std::vector<std::byte> all(count());
  allGather(std::vector{static_cast<std::byte>(own)}, all);
  return std::ranges::count(all, std::byte{1}) > 0;
}

void Peers::requireSame(std::string_view text, std::string_view what) {
  const uint64_t own = std::hash<std::string_view>()(text);
  std::vector<uint64_t> all(count());
  allGather(std::as_bytes(std::span(&own, 1)),
            std::as_writable_bytes(std::span(all)));
  for (int64_t peer = 1; peer < count(); ++peer)
    if (all[peer] != all[0])
      fail("rank ", peer, " differs from rank 0 in its ", what);
}

std::unique_ptr<Peers> joinPeers(int64_t ranks, const std::string &rendezvous,
                                 std::optional<int64_t> ownRank) {
  if (ranks == 1)
    return std::make_unique<Peers>();
  Placement placement =
      ownRank ? Placement{"the caller", *ownRank, ranks, *ownRank, ranks}
              : Placement::find();
  require(placement.rank >= 0 && placement.rank < placement.ranks,
          "there is no rank ", placement.rank, " of ", ranks);
  if (placement.ranks == 1)
    fail("the program is for ", ranks,
         " GPUs, and needs a process for each; start them with memopt-run, "
         "torchrun, mpirun or srun");
  if (placement.ranks != ranks)
    fail(placement.launcher, " started ", placement.ranks,
         " ranks, and the program is for ", ranks,
         "; compile it with --gpus=", placement.ranks);
  if (!rendezvous.empty())
    placement.rendezvous = rendezvous;
  else if (auto peers = placement.hasOpenMpi ? connectMpi(placement) : nullptr)
    return peers;
  if (placement.rendezvous.empty())
    fail("the ranks are on several machines, and do not know rank 0's; give "
         "--rendezvous=HOST:PORT");
  return connectSockets(placement);
}

} // namespace memopt
