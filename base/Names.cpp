#include "base/Names.h"

#include <algorithm>
#include <span>
#include <vector>

namespace memopt {

/// PEFT saves these tensors without the adapter's name that follows them.
static bool endsName(std::string_view part) {
  return part == "lora_magnitude_vector" || part == "lora_embedding_A" ||
         part == "lora_embedding_B" || part == "trainable_tokens_delta";
}

/// Only their wrappers' depth tells the adapters of one module's experts apart.
static bool leadsToFactor(std::span<const std::string_view> parts) {
  const auto next = std::ranges::find_if(
      parts, [](std::string_view part) { return part != "base_layer"; });
  return next != parts.end() && (*next == "lora_A" || *next == "lora_B");
}

std::string plainName(std::string_view name) {
  if (const size_t start = name.find(kPeftPrefix);
      start != std::string_view::npos)
    name.remove_prefix(start + kPeftPrefix.size());
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= name.size();) {
    const size_t end = std::min(name.find('.', start), name.size());
    parts.push_back(name.substr(start, end - start));
    start = end + 1;
  }
  std::string plain;
  for (size_t index = 0; index < parts.size(); ++index) {
    std::string_view part = parts[index];
    const std::string_view before = index > 0 ? parts[index - 1] : "";
    const bool isLast = index + 1 == parts.size();
    const bool namesAdapter =
        !isLast && (before == "lora_A" || before == "lora_B" ||
                    before == "modules_to_save");
    if (namesAdapter || part == "modules_to_save" ||
        (part == "base_layer" &&
         !leadsToFactor(std::span(parts).subspan(index))))
      continue;
    if (isLast && before.ends_with("LayerNorm"))
      part = part == "gamma" ? "weight" : part == "beta" ? "bias" : part;
    plain += plain.empty() ? "" : ".";
    plain += part;
    if (endsName(part))
      break;
  }
  return plain;
}

std::string ownerOf(std::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == std::string_view::npos ? 0 : dot));
}

bool endsWithPath(std::string_view name, std::string_view suffix) {
  return name.ends_with(suffix) &&
         (name.size() == suffix.size() ||
          name[name.size() - suffix.size() - 1] == '.');
}

} // namespace memopt
