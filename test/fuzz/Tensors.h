#ifndef MEMOPT_TEST_TENSORS_H
#define MEMOPT_TEST_TENSORS_H

// What the targets that read safetensors files share.

#include "Tokens.h"
#include "train/Session.h"

namespace memopt::fuzz {

/// The seeds belong to these files. Targets run in the project's root.
inline std::string findFixture(std::string_view name) {
  return concat("test/compat/1/", name);
}

inline Program loadFixture() { return loadProgram(findFixture("model.mopt")); }

inline Session &getSession() {
  static Session session(loadFixture(),
                         {.source = findFixture("weights.safetensors")},
                         {.device = MEMOPT_DEVICE_CPU});
  return session;
}

/// Mostly changes the header, and keeps the size before it right.
inline size_t mutateTensors(uint8_t *data, size_t size, size_t maxSize,
                            unsigned seed) {
  uint64_t length = 0;
  if (size < sizeof(length) || seed % 5 == 0)
    return LLVMFuzzerMutate(data, size, maxSize);
  std::memcpy(&length, data, sizeof(length));
  const std::string_view rest = asText(data, size).substr(sizeof(length));
  if (length > rest.size())
    return mutateText(data, size, maxSize, seed);
  const std::string header = TokenMutator(rest.substr(0, length), seed).run();
  const uint64_t changed = header.size();
  return copyOut(concat(asText(reinterpret_cast<const uint8_t *>(&changed),
                               sizeof(changed)),
                        header, rest.substr(length)),
                 data, maxSize);
}

} // namespace memopt::fuzz

#endif
