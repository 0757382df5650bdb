#include "Remat.h"

#include "base/Error.h"
#include "base/Files.h"
#include "memopt/Planning/Scheduler.h"

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

namespace memopt::solve {
namespace {

using namespace planning;

/// A few seconds' worth.
constexpr int64_t kMoves = 3'000'000;

void addNode(const nlohmann::json &fields, Problem &problem) {
  const auto index = static_cast<int>(problem.sizes.size());
  const auto has = [&](const char *key) {
    return fields.is_object() && fields.contains(key);
  };
  const auto isCount = [](const nlohmann::json &value, double limit) {
    return value.is_number() && value >= 0 && value < limit &&
           std::floor(value.get<double>()) == value.get<double>();
  };
  if (!has("size") || !isCount(fields["size"], 1e15))
    fail("needs a 'size' that is a whole number, at least 0");
  if (!has("cost") || !fields["cost"].is_number() || fields["cost"] < 0)
    fail("needs a 'cost' that is a number, at least 0");
  if (!has("inputs") || !fields["inputs"].is_array())
    fail("needs a list of 'inputs'");
  // A node that nothing reads must run all the same.
  Node node{.outputs = {index}, .cost = fields["cost"], .isPure = false};
  for (const nlohmann::json &input : fields["inputs"]) {
    if (!isCount(input, index))
      fail("has the input ", input, ", which is no earlier node");
    if (std::ranges::count(node.inputs, input.get<int>()) == 0)
      node.inputs.push_back(input);
    problem.nodes[input.get<int>() + 1].isPure = true;
  }
  problem.nodes.push_back(node);
  problem.sizes.push_back(fields["size"]);
}

/// The file's nodes stand between two that do nothing, since those never move.
Problem readGraph(const std::filesystem::path &path) {
  const auto graph = nlohmann::json::parse(MappedFile(path).text(), nullptr,
                                           /*allow_exceptions=*/false);
  if (!graph.is_array())
    fail(path, " is not a JSON list of nodes");
  Problem problem{.nodes = {{.isPure = false}}};
  for (const nlohmann::json &fields : graph) {
    try {
      addNode(fields, problem);
    } catch (const Error &error) {
      fail(path, ": node ", problem.sizes.size(), " ", error.what());
    }
  }
  problem.nodes.push_back({.isPure = false});
  return problem;
}

} // namespace

void scheduleFile(const std::filesystem::path &input, double fraction,
                  const std::filesystem::path &output) {
  if (!(fraction > 0 && std::isfinite(fraction)))
    fail("--fraction must be above 0, not ", fraction);
  const Problem problem = readGraph(input);
  const Schedule given = inGivenOrder(problem);
  const int64_t givenPeak = measurePeak(problem, given);
  const auto budget = static_cast<int64_t>(
      std::ceil(std::min(fraction, 1.0) * static_cast<double>(givenPeak)));
  const Schedule found =
      budget == givenPeak ? given : fitLiveBytes(problem, budget, kMoves);
  const int64_t peak = measurePeak(problem, found);
  if (peak > budget)
    throw DoesNotFit(concat("found no schedule within ", budget,
                            "; the lowest peak was ", peak));

  nlohmann::json steps = nlohmann::json::array();
  for (const int node : std::span(found).subspan(1, found.size() - 2))
    steps.push_back(node - 1);
  writeFile(output, steps.dump() + "\n");
  const double cost = sumOf(&Node::cost, problem, given);
  std::cerr << "peak " << peak << " of a budget of " << budget << ", for "
            << std::fixed << std::setprecision(2)
            << (cost > 0
                    ? std::abs(100 *
                               (sumOf(&Node::cost, problem, found) / cost - 1))
                    : 0)
            << "% more cost\n";
}

} // namespace memopt::solve
