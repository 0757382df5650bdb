#include "executor/Profile.h"

#include "base/Error.h"
#include "kernels/Contract.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace memopt {
namespace {

using Json = nlohmann::ordered_json;

/// Without its numbers, a name is that of the same op in every layer.
std::string hideNumbers(const std::string &label) {
  std::string hidden;
  for (const char letter : label)
    if (letter < '0' || letter > '9')
      hidden += letter;
    else if (!hidden.ends_with('*'))
      hidden += '*';
  return hidden;
}

std::string describeViews(const std::vector<std::unique_ptr<View>> &views) {
  constexpr size_t kMostShown = 4;
  std::string text;
  for (size_t index = 0; index < std::min(views.size(), kMostShown); ++index)
    text += concat(index > 0 ? " " : "", nameOf(views[index]->dtype),
                   describeShape(views[index]->shape));
  return views.size() > kMostShown ? text + " ..." : text;
}

/// Sums figures by what the launches have in common.
class Groups {
public:
  void add(const Json &common, const Json &figures) {
    const auto [found, isNew] = positions.try_emplace(common, groups.size());
    Json &group = isNew ? groups.emplace_back(common) : groups[found->second];
    for (const auto &[key, amount] : figures.items())
      group[key] = group.value(key, 0.0) + amount.get<double>();
  }

  /// The furthest above its floor first.
  std::vector<Json> rank() && {
    std::ranges::stable_sort(groups, std::greater(), [](const Json &group) {
      return group.value("seconds", 0.0) - group.value("floor_seconds", 0.0);
    });
    return std::move(groups);
  }

private:
  std::map<Json, size_t> positions;
  std::vector<Json> groups;
};

double shareOf(const Step &step) {
  const int64_t slots = step.launch->slots;
  return slots > 0 ? realProduct(step.used) / realProduct(slots) : 1;
}

double peakSecondsOf(const kernels::Work &work, const Program &program) {
  return work.productSeconds(program.half_flops, program.single_flops);
}

} // namespace

double PeakTimes::measure(const Entry &entry, const Usage &usage) {
  const bool isWhole = usage.counts.empty();
  if (isWhole && wholeEntries.contains(&entry))
    return wholeEntries[&entry];
  double seconds = 0;
  for (const Step &step : stepsOf(entry, usage)) {
    const auto [found, isNew] = wholeLaunches.try_emplace(step.launch);
    if (isNew)
      found->second = peakSecondsOf(kernels::workOf(*step.launch), program);
    seconds += shareOf(step) * found->second;
  }
  if (isWhole)
    wholeEntries[&entry] = seconds;
  return seconds;
}

void Profile::add(std::span<const Step> taken,
                  std::span<const double> seconds) {
  for (size_t index = 0; index < taken.size(); ++index) {
    Runs &own = runs[taken[index].launch];
    own.wholes += shareOf(taken[index]);
    ++own.count;
    own.seconds += seconds[index];
  }
  ++steps;
}

std::string Profile::describe(const Program &program) const {
  if (steps == 0)
    fail("no step was profiled");
  if (runs.empty())
    fail("the profiled steps launched nothing");
  Groups whole;
  Groups kinds;
  Groups ops;
  for (const auto &entry : program.entries) {
    for (const Launch *launch : launchesOf(*entry)) {
      const auto found = runs.find(launch);
      if (found == runs.end())
        continue;
      const double count = found->second.count / static_cast<double>(steps);
      const double wholes = found->second.wholes / static_cast<double>(steps);
      const kernels::Work work = kernels::workOf(*launch);
      const Json figures = {
          {"launches", count},
          {"seconds", found->second.seconds / static_cast<double>(steps)},
          {"floor_seconds", wholes * work.floorSeconds(program)},
          {"peak_seconds", wholes * peakSecondsOf(work, program)},
          {"bytes", wholes * (work.readBytes + work.writtenBytes)},
          {"flops", wholes * work.flops}};
      whole.add({{"target", program.target}, {"steps", steps}}, figures);
      kinds.add({{"kernel", launch->kernel}}, figures);
      ops.add({{"kernel", launch->kernel},
               {"label", hideNumbers(launch->label)},
               {"inputs", describeViews(launch->inputs)},
               {"outputs", describeViews(launch->outputs)}},
              figures);
    }
  }
  Json profile = std::move(whole).rank().at(0);
  profile["kinds"] = std::move(kinds).rank();
  profile["ops"] = std::move(ops).rank();
  return profile.dump(1, ' ', false, Json::error_handler_t::replace);
}

} // namespace memopt
