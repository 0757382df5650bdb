#include "base/Json.h"

#include "base/Error.h"

namespace memopt {

nlohmann::json parseJson(std::string_view text) {
  constexpr int kMostLevels = 64;
  nlohmann::json root = nlohmann::json::parse(text);
  std::vector<const nlohmann::json *> level = {&root};
  for (int depth = 0; !level.empty(); ++depth) {
    if (depth == kMostLevels)
      fail("its JSON nests deeper than ", kMostLevels, " levels");
    std::vector<const nlohmann::json *> next;
    for (const nlohmann::json *value : level)
      for (const nlohmann::json &item : *value)
        if (item.is_structured())
          next.push_back(&item);
    level = std::move(next);
  }
  return root;
}

nlohmann::ordered_json parseOrderedJson(std::string_view text) {
  // An ordered object copies its members while it is parsed.
  parseJson(text);
  return nlohmann::ordered_json::parse(text);
}

std::vector<int64_t> readSizes(const nlohmann::json &list) {
  const auto isSize = [](const nlohmann::json &item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), isSize))
    fail(list.dump().substr(0, 80), " is not a list of sizes");
  return list.get<std::vector<int64_t>>();
}

} // namespace memopt
