// Which keys a query sees, for both forms of our attention.

constexpr int kGroup = kHeads / kKeyHeads;

// Brings a product of a query and a key within the soft cap, and returns the
// derivative of that.
INLINE float capProduct(float &product) {
  if constexpr (kSoftcap == 0) {
    return 1;
  } else {
    constexpr float kUnit = kSoftcap / kScale;
    float bent;
    if constexpr (sizeof(Query::Element) == 2)
      bent = 1 - __fdividef(2, 1 + quickExp(product * (2 / kUnit)));
    else
      bent = tanhf(product / kUnit);
    product = bent * kUnit;
    return 1 - bent * bent;
  }
}

// One head of the queries of one batch row.
struct Head {
  // How often the list of the query's block names the key's block.
  INLINE int countListings(int query, int key) const {
    if constexpr (kBlockSize == 0) {
      return 1;
    } else {
      const auto *list = Blocks::at(arguments, row.batch, head,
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
    const int lastQuery = min(query + queries, row.queries()) - 1;
    const int lastKey = min(key + keys, row.keys()) - 1;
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
    return Bias::at(arguments, row.batch, head,
                    min(query, kLastQuery))[min(key, kLastKey)];
  }

  // Minus infinity where the key is hidden or past the end.
  INLINE float decodeBias(Bias::Element loaded, int key) const {
    const float bias = widen(loaded);
    return key >= row.keys() || bias <= kHiddenBias ? -infinity() : bias;
  }

  INLINE float storedBias(int query, int key) const {
    return decodeBias(loadBias(query, key), key);
  }

  // All that is added to the score of one pair.
  INLINE float bias(int query, int key) const {
    return query >= row.queries() || !areNear(query, query, key, key)
               ? -infinity()
               : storedBias(query, key) + listingBias(query, key);
  }

  INLINE i64 randomKey() const {
    if constexpr (kDropThreshold == 0)
      return 0;
    return widen(*RandomKeys::at(arguments, row.batch, head));
  }

  // The score of a key that has no value.
  INLINE float sink() const {
    if constexpr (!kHasSinks)
      return -infinity();
    return widen(*Sinks::at(arguments, head));
  }

  template <typename Tensor>
  INLINE auto *ofQuery(i64 query) const {
    return row.at<Tensor>(arguments, query, head);
  }
  template <typename Tensor>
  INLINE auto *ofKey(i64 key) const {
    return row.at<Tensor>(arguments, key, head / kGroup);
  }
  INLINE float &logSum(int query) const {
    return LogSumExp::at(arguments)[row.placeOf(head, query)];
  }
  INLINE float &meanSlope(int query) const {
    return MeanSlopes::at(arguments)[row.placeOf(head, query)];
  }

  // The partners from `begin` to `end` hold all that a run of queries or keys
  // can meet.
  struct Reach {
    int begin, end;
  };
  template <bool OwnsKeys>
  INLINE Reach findReach(int first, int count) const {
    Reach reach{0, !row.attends() ? 0 : OwnsKeys ? row.queries() : row.keys()};
    if constexpr (kBlockSize == 0 && kKeys <= kQueries) {
      constexpr i64 kBehind = kWindow > 0 ? kWindow : kQueries;
      constexpr i64 kBeyond = kCausal ? 0 : kWindow > 0 ? kAhead : kKeys;
      reach.begin = Max()(first - (OwnsKeys ? kBeyond : kBehind), i64{0});
      reach.end =
          Min()(i64{reach.end}, first + count + (OwnsKeys ? kBehind : kBeyond));
    }
    return reach;
  }

  const Arguments &arguments;
  Row row;
  int head;

  static constexpr int kLastQuery = kQueries - 1, kLastKey = kKeys - 1;

  static INLINE bool areNear(int query, int lastQuery, int key, int lastKey) {
    return (!kCausal || key <= lastQuery) &&
           (kWindow == 0 || lastKey > kLastQuery ||
            (key - lastQuery <= int{kAhead} &&
             query - lastKey <= int{kWindow}));
  }

  // Whether each of these queries is near each of these keys.
  static INLINE bool areAllNear(int query, int lastQuery, int key, int lastKey) {
    return (!kCausal || lastKey <= query) &&
           (kWindow == 0 || key > kLastQuery ||
            (lastKey - query <= int{kAhead} &&
             lastQuery - key <= int{kWindow}));
  }

  // A bit for each of the 64 partners from `first` on that `own` is near.
  template <bool OwnsKey>
  static INLINE u64 findNear(int own, int first) {
    const auto from = [&](i64 partner) {
      const i64 skipped = partner - first;
      return skipped > 63 ? 0 : ~0ULL << (skipped < 0 ? 0 : skipped);
    };
    u64 near = from(own - (OwnsKey ? kAhead : kWindow)) &
               ~from(own + (OwnsKey ? kWindow : kAhead) + 1);
    if (kWindow == 0 || (OwnsKey && own > kLastQuery))
      near = ~0ULL;
    else if (!OwnsKey)
      near |= from(kQueries);
    return !kCausal ? near : near & (OwnsKey ? from(own) : ~from(own + 1));
  }
};
