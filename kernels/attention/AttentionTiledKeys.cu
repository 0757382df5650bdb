// The gradient of the keys, of the values, or of both if their sums fit the
// registers together. It follows the queries' kernel, for the mean slopes.

struct OwnTiles {
  Tile<kOwn, kKeyDepth> keys;
  Tile<kOwn, kValueDepth> values;
};
// The values' gradient alone needs their tile only once the keys are done with.
union OwnKeys {
  Tile<kOwn, kKeyDepth> keys;
  Tile<kOwn, kValueDepth> values;
};
template <bool NeedsValues>
struct Owned {
  using Tiles = OwnTiles;
};
template <>
struct Owned<false> {
  using Tiles = OwnKeys;
};

struct Partners {
  Tile<kStep, kKeyDepth> queries[kStages];
  Tile<kStep, kValueDepth> incoming[kStages];
};

struct Shared {
  Owned<kSumsKeys>::Tiles own;
  Partners partners;
  // For each query its log-sum and its mean slope, of which a thread brings
  // one.
  alignas(16) float statistics[kStages][2 * kStep];
  float biases[kOwn];
};

// Sums that the kernel does not make are never touched, and take no registers.
using KeySums = Strip<kKeyDepth / (kSumsKeys ? kSlices : 1)>;
using ValueSums = Strip<kValueDepth / (kSumsValues ? kSlices : 1)>;

template <bool SumsKeys, bool SumsValues, typename Keyed, typename Valued>
INLINE void takeStep(Shared &shared, const Head &head, int firstKey,
                     int firstQuery, u32 stage, const Keeps<kStep, kOwn> &keeps,
                     Keyed &keySums, Valued &valueSums) {
  const auto &queries = shared.partners.queries[stage];
  const auto &incoming = shared.partners.incoming[stage];
  Strip<kStep> weights = multiplyRows<kKeySize>(shared.own.keys, queries),
               slopes;
  if constexpr (SumsKeys) {
    slopes = multiplyRows<kValueSize>(shared.own.values, incoming);
    awaitProducts(weights, slopes);
  } else {
    awaitProducts(weights);
  }
  const auto *pairs =
      reinterpret_cast<const float4 *>(shared.statistics[stage]) + lane() % 4;
  const auto meanOf = [&](int n, int e) {
    return e % 2 ? pairs[4 * n].w : pairs[4 * n].y;
  };
  const float *ownBiases = shared.biases + rowOf(0);
  EACH_OF(kStep) {
    if constexpr (kSoftcap > 0)
      slopes.at[n][e] =
          (keeps.keep<true>(slopes.at[n][e], n, e) - meanOf(n, e)) *
          capProduct(weights.at[n][e]);
    weights.at[n][e] =
        weights.at[n][e] * (kScale * kLog2E) + ownBiases[e / 2 * 8];
  }
  addBiasOfPairs<true>(weights, head, firstKey, firstQuery);
  EACH_OF(kStep) {
    const float4 pair = pairs[4 * n];
    const float share = twoToThe(weights.at[n][e] - (e % 2 ? pair.z : pair.x));
    weights.at[n][e] = keeps.keep<true>(share, n, e);
    slopes.at[n][e] = kSoftcap > 0 ? share * slopes.at[n][e]
                                   : weights.at[n][e] * slopes.at[n][e] -
                                         share * (e % 2 ? pair.w : pair.y);
  }
  if constexpr (SumsValues)
    mixRows(valueSums, weights, incoming);
  if constexpr (SumsKeys)
    mixRows(keySums, slopes, queries);
}

template <typename Tensor, int Size, int Width, typename Scratch>
INLINE void finish(Strip<Width> &sums, float factor, Scratch &tile,
                   Partners &partners, const Arguments &arguments,
                   const KeyOwner &own) {
  own.join<false>(sums.at, partners, Sum());
  if (!own.leads())
    return;
  EACH_OF(Width) sums.at[n][e] *= factor;
  storeStrip<Tensor, Size>(sums, tile, arguments, own.row, own.head, own.first,
                           own.row.keys());
}

template <bool SumsKeys = kSumsKeys, bool SumsValues = kSumsValues,
          typename Keyed = KeySums, typename Valued = ValueSums>
INLINE void keys(const Arguments &arguments) {
  Shared &shared = viewShared<Shared>();
  const KeyOwner own(arguments);
  if (own.isIdle)
    return;
  Staged<kOwn, kKeySize, kKeyDepth, false>().load<Key, kKeys>(
      shared.own.keys, arguments, own.row, own.head, own.first);
  if constexpr (SumsKeys)
    Staged<kOwn, kValueSize, kValueDepth, false>().load<Value, kKeys>(
        shared.own.values, arguments, own.row, own.head, own.first);

  Keeps<kStep, kOwn> keeps;
  Keyed keySums;
  Valued valueSums;
#pragma unroll 1
  for (int member = 0; member < kGroup; ++member) {
    const Head head{arguments, own.row, own.head * kGroup + member};
    const i64 randomKey = head.randomKey();
    Staged<kStep, kKeySize, kKeyDepth> nextQueries;
    Staged<kStep, kValueSize, kValueDepth> nextIncoming;
    float nextStatistic;
    const auto sumInto = [&](auto &...sums) {
      forEachStep(
          head.findReach<true>(own.first, kOwn),
          [&](int first) {
            return own.takes(first) ? head.meets(first, kStep, own.first, kOwn)
                                    : 0;
          },
          [&] {
            if (const int key = own.first + thread(); thread() < kOwn)
              shared.biases[thread()] =
                  head.decodeBias(loadBiasOfKey(head, key), key) * kLog2E;
          },
          [&](int first, u32 stage) {
            nextQueries.load<Query, kQueries>(shared.partners.queries[stage],
                                              arguments, head.row, head.head,
                                              first);
            nextIncoming.load<OutputGradient, kQueries>(
                shared.partners.incoming[stage], arguments, head.row, head.head,
                first);
            const u32 slot = thread() % (2 * kStep);
            const int query =
                min(first + int(slot / 2), head.row.queries() - 1);
            nextStatistic =
                *(slot % 2 ? &head.meanSlope(query) : &head.logSum(query));
          },
          [&](int first) { keeps.draw(randomKey, first, own.first); },
          [&](int first, u32 stage, float biasOfStep) {
            nextQueries.store(shared.partners.queries[stage]);
            nextIncoming.store(shared.partners.incoming[stage]);
            const u32 slot = thread();
            const float logSum =
                decodeLogSum(nextStatistic, head.row, first + slot / 2) -
                biasOfStep;
            if (slot < 2 * kStep)
              shared.statistics[stage][slot] =
                  slot % 2 ? nextStatistic : logSum;
          },
          [&](int first, u32 stage) {
            takeStep<SumsKeys, SumsValues>(shared, head, own.first, first,
                                           stage, keeps, keySums, valueSums);
          },
          sums...);
    };
    if constexpr (!SumsValues)
      sumInto(keySums);
    else if constexpr (!SumsKeys)
      sumInto(valueSums);
    else
      sumInto(valueSums, keySums);
  }
  if constexpr (SumsKeys)
    finish<KeyGradient, kKeySize>(keySums, kScale * kGain, shared.own.keys,
                                  shared.partners, arguments, own);
  if constexpr (SumsValues)
    finish<ValueGradient, kValueSize>(valueSums, kGain, shared.own.values,
                                      shared.partners, arguments, own);
}
