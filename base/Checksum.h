#ifndef MEMOPT_BASE_CHECKSUM_H
#define MEMOPT_BASE_CHECKSUM_H

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s; // NOLINT(readability-identifier-naming): xxHash's name

namespace memopt {

/// XXH3 of bytes that come in pieces. It shows damage, not tampering.
class Checksum {
public:
  Checksum();

  Checksum &add(std::span<const std::byte> bytes);
  Checksum &add(std::string_view text) {
    return add(std::as_bytes(std::span(text)));
  }
  uint64_t value() const;

private:
  struct Release {
    void operator()(XXH3_state_s *state) const;
  };
  std::unique_ptr<XXH3_state_s, Release> state;
};

/// `bytes`, and then their checksum. That also covers `key`, which is not kept.
std::string appendChecksum(std::string bytes, std::string_view key = {});

/// The bytes that appendChecksum was given with `key`, unless they are damaged.
std::optional<std::string_view> stripChecksum(std::string_view bytes,
                                              std::string_view key = {});

} // namespace memopt

#endif
