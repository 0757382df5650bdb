#ifndef MEMOPT_BASE_JSON_H
#define MEMOPT_BASE_JSON_H

#include <nlohmann/json.hpp>
#include <string_view>

namespace memopt {

/// Parses a stranger's JSON. The library copies and prints by recursion, so
/// this refuses deep nesting. It fails with a message that names no file.
nlohmann::json parseJson(std::string_view text);

/// The same for small texts, keeping the order of keys.
nlohmann::ordered_json parseOrderedJson(std::string_view text);

/// The library would also convert fractions and numbers out of range.
std::vector<int64_t> readSizes(const nlohmann::json &list);

} // namespace memopt

#endif
