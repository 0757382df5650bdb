#ifndef MEMOPT_RANKS_PEERS_H
#define MEMOPT_RANKS_PEERS_H

#include "base/DType.h"
#include "ranks/Placement.h"

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace memopt {

/// The processes that run a program together, and their link between hosts.
/// All must make the same calls, with the same sizes. This base is a process
/// that is alone.
class Peers {
public:
  using Bytes = std::span<std::byte>;
  using ConstBytes = std::span<const std::byte>;

  explicit Peers(Placement placement = {}) : placement(std::move(placement)) {}
  Peers(const Peers &) = delete;
  Peers &operator=(const Peers &) = delete;
  virtual ~Peers() = default;

  const Placement &place() const { return placement; }
  int64_t rank() const { return placement.rank; }
  int64_t count() const { return placement.ranks; }
  virtual std::string_view linkName() const { return "no link"; }

  /// Rank 0 gets all parts in the order of the ranks, and the others nothing.
  virtual std::vector<std::byte> gather(ConstBytes part);
  /// Every rank gets the bytes of rank 0.
  virtual void broadcast(Bytes /*bytes*/) {}
  virtual void allGather(ConstBytes part, Bytes whole);
  /// Of f32 or i64. `sums` is as large as `terms`, or is this rank's run.
  virtual void sum(ConstBytes terms, Bytes sums, DType dtype);
  /// Whether any rank says so.
  bool any(bool own);
  void waitForAll() { any(false); }
  /// Fails on all ranks, saying `what` differs, unless all give the same text.
  void requireSame(std::string_view text, std::string_view what);

  /// Fails, naming it, if another rank has been gone for some seconds. For
  /// waits that the link has no part in.
  virtual void checkAlive() {}

private:
  Placement placement;
};

/// Joins the other ranks of a program that has that many. A `rendezvous`
/// overrides the launcher's. With `ownRank`, there is no launcher, and all are
/// on this machine.
std::unique_ptr<Peers> joinPeers(int64_t ranks, const std::string &rendezvous,
                                 std::optional<int64_t> ownRank);

std::unique_ptr<Peers> connectSockets(const Placement &placement);
/// Null if Open MPI's library is absent.
std::unique_ptr<Peers> connectMpi(const Placement &placement);

} // namespace memopt

#endif
