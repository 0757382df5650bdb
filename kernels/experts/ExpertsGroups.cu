// Sorts the pairs by their experts, keeping their order, and deals them to
// tiles. Nothing returns to the host, so a step replays however tokens route.

// Some of one expert's pairs, as a run of the order.
struct Group {
  int expert, first, count;
};

INLINE int countPairs(const Arguments &arguments) {
  return shorten(arguments, kTokens) * kPicks;
}
INLINE int *orderOf(const Arguments &arguments) {
  return Workspace::at(arguments);
}
INLINE Group *groupsOf(const Arguments &arguments) {
  return reinterpret_cast<Group *>(orderOf(arguments) + kTokens * kPicks);
}

// A block for each expert, and a last one for the pairs of none. Each reads all
// choices, so none waits for another.
INLINE void group(const Arguments &arguments) {
  constexpr int kWarps = kGroupThreads / 32;
  const int expert = blockIdx.x, lane = threadIdx.x % 32;
  const int pairs = countPairs(arguments);
  const int share = (pairs + kGroupThreads - 1) / kGroupThreads * 32;
  const int start = threadIdx.x / 32 * share + lane;
  const auto choiceAt = [&](int pair) -> int {
    if (pair >= pairs)
      return kExperts + 1;
    const auto choice = Choices::at(arguments)[pair];
    return choice >= 0 && choice < kExperts ? choice : kExperts;
  };

  int below = 0, own = 0;
#pragma unroll 8
  for (int step = 0; step < share; step += 32) {
    const int choice = choiceAt(start + step);
    below += choice < expert;
    own += choice == expert;
  }
  __shared__ int2 ofWarp[kWarps];
  const int2 sums = {reduceThreads<32>(below, Sum()),
                     reduceThreads<32>(own, Sum())};
  if (lane == 0)
    ofWarp[threadIdx.x / 32] = sums;
  __syncthreads();
  static_assert(kWarps == 32);
  const int2 other = ofWarp[lane];
  const int first = reduceThreads<32>(other.x, Sum());
  const int count = reduceThreads<32>(other.y, Sum());
  int next =
      first + reduceThreads<32>(lane < threadIdx.x / 32 ? other.y : 0, Sum());

#pragma unroll 8
  for (int step = 0; step < share; step += 32) {
    const bool isOwn = choiceAt(start + step) == expert;
    const u32 owners = __ballot_sync(kWholeWarp, isOwn);
    if (isOwn)
      orderOf(arguments)[next + __popc(owners & ((1u << lane) - 1))] =
          start + step;
    next += __popc(owners);
  }

  if constexpr (kIsOuter) {
    if (threadIdx.x == 0)
      groupsOf(arguments)[expert] = {expert, first, count};
  } else {
    // Numbered so, an expert has enough tiles, and knows them by itself.
    const int tiles = (first + count) / kRows - first / kRows + 1;
    for (int tile = threadIdx.x; tile < tiles; tile += kGroupThreads)
      groupsOf(arguments)[first / kRows + expert + tile] = {
          expert, first + tile * kRows, min(count - tile * kRows, kRows)};
  }
}

// What a block of the product computes. Its rows are the group's pairs, or in
// `expert_outer` a run of the depth, for which it sums over those.
struct Task {
  INLINE explicit Task(const Arguments &arguments) {
    constexpr u32 kColumnTiles = (kAllColumns + kColumns - 1) / kColumns;
    constexpr u32 kRowTiles = kIsOuter ? (kDepth + kRows - 1) / kRows : 1;
    const int index = blockIdx.x / kColumnTiles / kRowTiles;
    firstRow = blockIdx.x / kColumnTiles % kRowTiles * kRows;
    firstColumn = blockIdx.x % kColumnTiles * kColumns;
    Group group = {};
    if (kIsOuter || index <= countPairs(arguments) / kRows + kExperts)
      group = groupsOf(arguments)[index];
    expert = group.expert;
    count = group.count;
    pairs = orderOf(arguments) + group.first;
  }

  INLINE bool isIdle() const { return !kIsOuter && count <= 0; }

  template <typename Tensor>
  INLINE const typename Tensor::Element *rowOf(const Arguments &arguments,
                                               int index) const {
    const u32 pair = pairs[index];
    return Tensor::at(arguments, pair / u32{kPicks}, pair % u32{kPicks});
  }

  // Null for a row of the tile that the result lacks.
  INLINE Result::Element *resultAt(const Arguments &arguments, int row) const {
    if (kIsOuter ? firstRow + row >= kDepth : row >= count)
      return nullptr;
    const i64 line = kIsOuter ? expert * kDepth + firstRow + row : pairs[row];
    return Result::at(arguments) + line * kAllColumns + firstColumn;
  }

  INLINE float biasAt(const Arguments &arguments, int column) const {
    if constexpr (kHasBias)
      if (expert < kExperts && firstColumn + column < kAllColumns)
        return widen(Bias::at(arguments, expert)[firstColumn + column]);
    return 0;
  }

  int expert, count, firstRow, firstColumn;
  const int *pairs;
};
