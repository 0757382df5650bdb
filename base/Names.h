#ifndef MEMOPT_BASE_NAMES_H
#define MEMOPT_BASE_NAMES_H

#include <string>
#include <string_view>

namespace memopt {

/// What PEFT puts before the names of the model that it wraps.
constexpr std::string_view kPeftPrefix = "base_model.model.";

/// A weight's name without what PEFT adds to it, and in today's spelling:
/// `base_model.model.q.base_layer.weight` is `q.weight`, and
/// `q.lora_A.default.weight` is `q.lora_A.weight`.
std::string plainName(std::string_view name);

/// All before the last dot, which is the module that owns a weight.
std::string ownerOf(std::string_view name);

/// Whether `suffix` is all of `name`, or all that follows one of its dots.
bool endsWithPath(std::string_view name, std::string_view suffix);

} // namespace memopt

#endif
