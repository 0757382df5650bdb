#include "base/Checksum.h"

#include <cstring>
#include <xxhash.h>

namespace memopt {

void Checksum::Release::operator()(XXH3_state_s *state) const {
  XXH3_freeState(state);
}

Checksum::Checksum() : state(XXH3_createState()) {
  if (!state)
    throw std::bad_alloc();
  XXH3_64bits_reset(state.get());
}

Checksum &Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state.get(), bytes.data(), bytes.size());
  return *this;
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(state.get()); }

std::string appendChecksum(std::string bytes, std::string_view key) {
  const uint64_t checksum = Checksum().add(key).add(bytes).value();
  bytes.append(reinterpret_cast<const char *>(&checksum), sizeof(checksum));
  return bytes;
}

std::optional<std::string_view> stripChecksum(std::string_view bytes,
                                              std::string_view key) {
  uint64_t checksum = 0;
  if (bytes.size() < sizeof(checksum))
    return std::nullopt;
  const std::string_view body =
      bytes.substr(0, bytes.size() - sizeof(checksum));
  std::memcpy(&checksum, &bytes[body.size()], sizeof(checksum));
  if (checksum != Checksum().add(key).add(body).value())
    return std::nullopt;
  return body;
}

} // namespace memopt
