#include "executor/Lanes.h"

#include <algorithm>

namespace memopt {

static bool conflict(const Lanes::Access &lhs, const Lanes::Access &rhs) {
  return (lhs.writes || rhs.writes) && lhs.begin < rhs.end &&
         rhs.begin < lhs.end;
}

int64_t Lanes::findLastConflict(int lane,
                                const std::vector<Access> &accesses) const {
  // An older launch is waited for in any case, which bounds the search.
  constexpr int64_t kWindow = 64;
  for (auto launch = lanes[lane].rbegin(); launch != lanes[lane].rend();
       ++launch)
    if (std::ssize(placed) - *launch > kWindow ||
        std::ranges::find_first_of(accesses, placed[*launch].accesses,
                                   conflict) != accesses.end())
      return *launch;
  return -1;
}

int64_t Lanes::lastOf(int lane) const {
  return lanes[lane].empty() ? -1 : lanes[lane].back();
}

std::vector<int64_t> Lanes::add(std::vector<Access> accesses) {
  Front needs{};
  int idlest = 0;
  for (int lane = 0; lane < kCount; ++lane) {
    needs[lane] = findLastConflict(lane, accesses);
    idlest = lastOf(lane) < lastOf(idlest) ? lane : idlest;
  }
  // A chain stays in its lane.
  const int64_t latest = std::ranges::max(needs);
  const bool continues = latest >= 0 && lastOf(placed[latest].lane) == latest;
  Placed own{std::move(accesses), continues ? placed[latest].lane : idlest};
  needs[own.lane] = lastOf(own.lane);

  std::vector<int64_t> waits;
  own.ended.fill(-1);
  std::ranges::sort(needs, std::greater());
  for (const int64_t need : needs) {
    if (need < 0 || own.ended[placed[need].lane] >= need)
      continue;
    waits.push_back(need);
    for (int lane = 0; lane < kCount; ++lane)
      own.ended[lane] = std::max(own.ended[lane], placed[need].ended[lane]);
  }
  own.ended[own.lane] = std::ssize(placed);
  lanes[own.lane].push_back(std::ssize(placed));
  placed.push_back(std::move(own));
  return waits;
}

} // namespace memopt
