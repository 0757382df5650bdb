#ifndef MEMOPT_SUPPORT_SHARDING_H
#define MEMOPT_SUPPORT_SHARDING_H

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"

namespace memopt {

/// What ranks divide among themselves. Each level includes those before it.
enum class Sharding : uint8_t { Replicated, Optimizer, Gradients, Parameters };
constexpr std::array<llvm::StringLiteral, 4> kShardings = {
    "replicated", "optimizer", "gradients", "parameters"};

inline std::optional<Sharding> findSharding(llvm::StringRef name) {
  const auto *const found = llvm::find(kShardings, name);
  if (found == kShardings.end())
    return std::nullopt;
  return static_cast<Sharding>(found - kShardings.begin());
}

} // namespace memopt

#endif
