// Every rank has one connection, to rank 0. A message is its size and its
// bytes. A negative size is rank 0's last word, and names the rank it has lost.

#include "ranks/Peers.h"
#include "ranks/Socket.h"

#include "base/Error.h"

#include <algorithm>
#include <optional>

namespace memopt {
namespace {

using namespace std::chrono_literals;
using Clock = Socket::Clock;

constexpr auto kTimeToJoin = 10min;
/// A rank that has finished may leave while the others still end their step.
constexpr auto kTimeToFinish = 5s;

struct Greeting {
  int64_t magic = 0x3154504f4d454d; // MEMOPT1
  int64_t rank = 0;
  int64_t ranks = 0;
};

template <typename T>
std::span<std::byte> bytesOf(T &value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

class SocketPeers final : public Peers {
public:
  explicit SocketPeers(const Placement &placement)
      : Peers(placement), sockets(rank() == 0 ? count() : 1) {
    const Clock::time_point deadline = Clock::now() + kTimeToJoin;
    if (rank() == 0) {
      acceptAll(deadline);
      return;
    }
    sockets[0] = Socket::connect(placement.rendezvous, deadline);
    Greeting greeting{.rank = rank(), .ranks = count()};
    if (!sockets[0].isOpen() || !sockets[0].send(bytesOf(greeting)))
      fail("rank 0 does not answer at ", placement.rendezvous);
  }

  std::string_view linkName() const override { return "sockets"; }

  std::vector<std::byte> gather(ConstBytes part) override {
    if (rank() > 0) {
      send(0, part);
      return {};
    }
    std::vector<std::byte> whole(count() * part.size());
    std::ranges::copy(part, whole.begin());
    for (int64_t peer = 1; peer < count(); ++peer)
      receive(peer, std::span(whole).subspan(peer * part.size(), part.size()));
    return whole;
  }

  void broadcast(Bytes bytes) override {
    if (rank() > 0)
      return receive(0, bytes);
    for (int64_t peer = 1; peer < count(); ++peer)
      send(peer, bytes);
  }

  void checkAlive() override {
    if (lost && Clock::now() > lost->second)
      failWithout(lost->first);
    for (int64_t peer = 0; !lost && peer < std::ssize(sockets); ++peer)
      if (sockets[peer].isOpen() && sockets[peer].hasHungUp())
        lost = {peer, Clock::now() + kTimeToFinish};
  }

private:
  /// Whatever else connects is dropped.
  void acceptAll(Clock::time_point deadline) {
    const Socket listener =
        Socket::bind(place().rendezvous, !place().isOneMachine);
    listener.listen();
    for (int64_t missing = 1; missing < count();) {
      Socket next = listener.accept(deadline);
      if (!next.isOpen())
        fail("rank ", missing, " has not joined at ", place().rendezvous,
             " in ", kTimeToJoin.count(), " minutes");
      Greeting greeting;
      if (next.receive(bytesOf(greeting), Clock::now() + 5s) &&
          greeting.magic == Greeting().magic && greeting.ranks == count() &&
          greeting.rank > 0 && greeting.rank < count() &&
          !sockets[greeting.rank].isOpen())
        sockets[greeting.rank] = std::move(next);
      while (missing < count() && sockets[missing].isOpen())
        ++missing;
    }
  }

  void send(int64_t peer, ConstBytes bytes) {
    int64_t size = std::ssize(bytes);
    if (!sockets[peer].send(bytesOf(size)) || !sockets[peer].send(bytes))
      failWithout(peer);
  }

  void receive(int64_t peer, Bytes bytes) {
    int64_t size = 0;
    if (!sockets[peer].receive(bytesOf(size)))
      failWithout(peer);
    if (size < 0)
      failWithout(-size);
    if (size != std::ssize(bytes))
      fail("rank ", peer,
           " is at another point of the run; all ranks need "
           "the same program, data and options");
    if (!sockets[peer].receive(bytes))
      failWithout(peer);
  }

  [[noreturn]] void failWithout(int64_t peer) {
    int64_t word = -peer;
    for (const Socket &socket : sockets) {
      if (rank() == 0 && socket.isOpen())
        socket.send(bytesOf(word));
      else if (peer == 0 && socket.receive(bytesOf(word), Clock::now()) &&
               word < 0)
        peer = -word;
    }
    fail("rank ", peer, " has ended, so the run cannot go on");
  }

  /// By the rank at the other end.
  std::vector<Socket> sockets;
  /// A rank that has hung up, and when that stops this one.
  std::optional<std::pair<int64_t, Clock::time_point>> lost;
};

} // namespace

std::unique_ptr<Peers> connectSockets(const Placement &placement) {
  return std::make_unique<SocketPeers>(placement);
}

} // namespace memopt
