// Which keys a query sees, for both forms of our attention.

constexpr int kGroup = kHeads / kKeyHeads;

INLINE u32 thread() { return threadIdx.x % kThreads; }
INLINE int lane() { return thread() % 32; }

// One head of the queries of one batch row.
struct Head {
  // How often the list of the query's block names the key's block.
  INLINE int countListings(int query, int key) const {
    if constexpr (kBlockSize == 0) {
      return 1;
    } else {
      const auto *list = Blocks::at(arguments, batch, head,
                                    min(query, kLastQuery) / int{kBlockSize});
      int count = 0;
      for (int i = 0; i < kListLength; ++i)
        count += list[i] == key / int{kBlockSize} || list[i] == kEveryBlock;
      return count;
    }
  }

  // Zero unless one of a run of queries may see one of a run of keys. If each
  // run lies in one block, it is how often the list names the keys.
  INLINE int meets(int query, int queries, int key, int keys) const {
    const int lastQuery = min(query + queries - 1, kLastQuery);
    const int lastKey = min(key + keys - 1, kLastKey);
    if (!areNear(query, lastQuery, key, lastKey))
      return 0;
    if constexpr (kBlockSize == 0) {
      return 1;
    } else {
      constexpr int kSize = kBlockSize;
      for (int q = query / kSize * kSize; q <= lastQuery; q += kSize)
        for (int k = key / kSize * kSize; k <= lastKey; k += kSize)
          if (const int count = countListings(q, k))
            return count;
      return 0;
    }
  }

  // What the lists add to a score: a key that is named twice weighs double.
  INLINE float listingBias(int query, int key) const {
    return kBlockSize == 0 ? 0 : logf(countListings(query, key));
  }

  INLINE Bias::Element loadBias(int query, int key) const {
    if constexpr (!kHasBias)
      return {};
    return Bias::at(arguments, batch, head,
                    min(query, kLastQuery))[min(key, kLastKey)];
  }

  // Minus infinity where the key is hidden or past the end.
  static INLINE float decodeBias(Bias::Element loaded, int key) {
    const float bias = widen(loaded);
    return key > kLastKey || bias <= kHiddenBias ? -infinity() : bias;
  }

  INLINE float storedBias(int query, int key) const {
    return decodeBias(loadBias(query, key), key);
  }

  // All that is added to the score of one pair.
  INLINE float bias(int query, int key) const {
    return query > kLastQuery || !areNear(query, query, key, key)
               ? -infinity()
               : storedBias(query, key) + listingBias(query, key);
  }

  INLINE i64 randomKey() const {
    if constexpr (kDropThreshold == 0)
      return 0;
    return widen(*RandomKeys::at(arguments, batch, head));
  }

  const Arguments &arguments;
  int batch, head;

  static constexpr int kLastQuery = kQueries - 1, kLastKey = kKeys - 1;

  static INLINE bool areNear(int query, int lastQuery, int key, int lastKey) {
    constexpr int kReach = kWindow;
    return (!kCausal || key <= lastQuery) &&
           (kReach == 0 || lastKey > kLastQuery ||
            (key - lastQuery <= kReach && query - lastKey <= kReach));
  }

  // Whether each of these queries is near each of these keys.
  static INLINE bool areAllNear(int query, int lastQuery, int key, int lastKey) {
    constexpr int kReach = kWindow;
    return (!kCausal || lastKey <= query) &&
           (kReach == 0 || key > kLastQuery ||
            (lastKey - query <= kReach && lastQuery - key <= kReach));
  }

  // A bit for each of the 64 partners from `first` on that `own` is near.
  template <bool OwnsKey>
  static INLINE u64 findNear(int own, int first) {
    const auto from = [&](i64 partner) {
      const i64 skipped = partner - first;
      return skipped > 63 ? 0 : ~0ULL << (skipped < 0 ? 0 : skipped);
    };
    u64 near = from(own - kWindow) & ~from(own + kWindow + 1);
    if (kWindow == 0 || (OwnsKey && own > kLastQuery))
      near = ~0ULL;
    else if (!OwnsKey)
      near |= from(kQueries);
    return !kCausal ? near : near & (OwnsKey ? from(own) : ~from(own + 1));
  }
};

INLINE float &meanSlopeOf(const Head &head, int query) {
  return MeanSlopes::at(
      head.arguments)[(head.batch * kHeads + head.head) * kQueries + query];
}
