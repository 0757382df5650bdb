#include "ranks/Socket.h"

#include "base/Error.h"

#include <algorithm>
#include <cstring>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <thread>
#include <unistd.h>

namespace memopt {

static sockaddr_in resolve(const std::string &address) {
  const size_t colon = address.rfind(':');
  const std::string port = address.substr(colon + 1);
  if (colon == std::string::npos || port.empty() || port.size() > 5 ||
      port.find_first_not_of("0123456789") != std::string::npos ||
      std::stoi(port) > UINT16_MAX)
    fail("the rendezvous '", address, "' is not HOST:PORT");
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo *found = nullptr;
  if (const int error = getaddrinfo(address.substr(0, colon).c_str(),
                                    port.c_str(), &hints, &found))
    fail("cannot find the rendezvous ", address, ": ", gai_strerror(error));
  const sockaddr_in resolved = *reinterpret_cast<sockaddr_in *>(found->ai_addr);
  freeaddrinfo(found);
  return resolved;
}

Socket::Socket(int descriptor) : descriptor(descriptor) {
  if (descriptor < 0)
    fail("cannot open a socket: ", std::strerror(errno));
  const auto set = [&](int level, int option, int value) {
    setsockopt(descriptor, level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // A machine that is gone closes nothing. These notice it in 20 seconds.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 8);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 3);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
}

Socket::~Socket() {
  if (isOpen())
    close(descriptor);
}

Socket Socket::bind(const std::string &address, bool forOthers) {
  sockaddr_in place = resolve(address);
  // Debian gives a machine's name the address 127.0.1.1.
  const uint32_t host = ntohl(place.sin_addr.s_addr);
  if (forOthers && host >> 24U == IN_LOOPBACKNET && host != INADDR_LOOPBACK)
    place.sin_addr.s_addr = htonl(INADDR_ANY);
  Socket bound(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::bind(bound.descriptor, reinterpret_cast<sockaddr *>(&place),
             sizeof(place)) != 0)
    fail("cannot listen on ", address, ": ", std::strerror(errno),
         "; give another with --rendezvous=HOST:PORT");
  return bound;
}

Socket Socket::connect(const std::string &address, Clock::time_point deadline) {
  const sockaddr_in place = resolve(address);
  while (Clock::now() < deadline) {
    Socket attempt(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    // With nobody listening, a socket can be given that very port and reach
    // itself.
    if (::connect(attempt.descriptor,
                  reinterpret_cast<const sockaddr *>(&place),
                  sizeof(place)) == 0 &&
        attempt.port() != ntohs(place.sin_port))
      return attempt;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return {};
}

int Socket::port() const {
  sockaddr_in place{};
  socklen_t size = sizeof(place);
  getsockname(descriptor, reinterpret_cast<sockaddr *>(&place), &size);
  return ntohs(place.sin_port);
}

void Socket::listen() const {
  if (::listen(descriptor, SOMAXCONN) != 0)
    fail("cannot listen on port ", port(), ": ", std::strerror(errno));
}

Socket Socket::accept(Clock::time_point deadline) const {
  if (!waitFor(POLLIN, deadline))
    return {};
  return Socket(accept4(descriptor, nullptr, nullptr, SOCK_CLOEXEC));
}

bool Socket::waitFor(short events, Clock::time_point deadline) const {
  pollfd wanted{descriptor, events};
  for (;;) {
    const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(
        deadline - Clock::now());
    if (poll(&wanted, 1,
             static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000))) >
        0)
      return true;
    if (left.count() <= 0)
      return false;
  }
}

bool Socket::send(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent =
        ::send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR)
      return false;
    bytes = bytes.subspan(std::max<ssize_t>(sent, 0));
  }
  return true;
}

bool Socket::receive(std::span<std::byte> bytes,
                     Clock::time_point deadline) const {
  while (!bytes.empty()) {
    if (!waitFor(POLLIN, deadline))
      return false;
    const ssize_t received = recv(descriptor, bytes.data(), bytes.size(), 0);
    if (received == 0 || (received < 0 && errno != EINTR))
      return false;
    bytes = bytes.subspan(std::max<ssize_t>(received, 0));
  }
  return true;
}

bool Socket::hasHungUp() const { return waitFor(POLLRDHUP, Clock::now()); }

} // namespace memopt
