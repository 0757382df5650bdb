// A tile of the dropout mask. A crew draws it together, since one draw
// serves 8 keys and no thread holds as many neighbours. There are two in turn,
// since one warp may draw while another still reads.
template <int Queries, int Keys>
struct Keeps {
  // Each thread makes one word, whose halves have the even and the odd keys.
  static constexpr int kKeysPerWord = Queries * Keys / kCrew;
  static constexpr int kEights = kKeysPerWord / 8;
  static constexpr u32 kTopBits = 0x80008000;
  static constexpr bool kHasShortCounter =
      kQueries * kDrawsPerQuery < 1LL << 34;

  INLINE void draw(i64 randomKey, u32 firstQuery, u32 firstKey) {
    if constexpr (kDropThreshold > 0) {
      const u64 first =
          (firstQuery + placeInCrew() % Queries) * u64{kDrawsPerQuery / 8} +
          (firstKey + placeInCrew() / Queries * kKeysPerWord) / 8;
      u32 kept = 0;
    UNROLL for (int eight = 0; eight < kEights; ++eight) {
        const u64 counter = first + eight;
        const Draws draws(randomKey, kHasShortCounter ? u32(counter) : counter);
        UNROLL for (int pair = 0; pair < 4; ++pair)
          kept += compare(draws.pairAt(pair)) >> (15 - pair * kEights - eight);
      }
      turn ^= 1;
      words()[placeInCrew()] = kept;
    }
  }

  // For an element of a strip. Without kGain, which the sums take at their end.
  // All that depends on the thread comes first, so that elements share it.
  template <bool OwnsKeys>
  INLINE float keep(float x, int n, int e) const {
    if constexpr (kDropThreshold == 0)
      return x;
    const u32 own = OwnsKeys ? rowOf(0) : columnOf(0, 0);
    const u32 later = OwnsKeys ? e / 2 * 8 : n * 8 + e % 2;
    const u32 *first = words() + own / kKeysPerWord * Queries +
                       (OwnsKeys ? columnOf(0, 0) : rowOf(0));
    const u32 word = first[later / kKeysPerWord * Queries +
                           (OwnsKeys ? n * 8 + e % 2 : e / 2 * 8)];
    if (OwnsKeys)
      return word & 1U << (bitOf(own) + bitOf(later)) ? x : 0;
    return word >> bitOf(own) & 1U << bitOf(later) ? x : 0;
  }

private:
  static INLINE u32 bitOf(u32 key) {
    return key % 2 * 16 + key % 8 / 2 * kEights + key % kKeysPerWord / 8;
  }

  // Sets the top bit of each half that reaches the threshold.
  static INLINE u32 compare(u32 pair) {
    constexpr u32 kKept = kDropThreshold < 0x10000 ? kTopBits : 0;
    const u32 rest = (pair | kTopBits) - u32{kDropThreshold % 0x8000} * 0x10001;
    return (kDropThreshold < 0x8000 ? pair | rest : pair & rest) & kKept;
  }

  INLINE u32 *words() const {
    __shared__ __align__(16) u32 tiles[2][kThreads];
    return tiles[turn] + slice() * kCrew;
  }

  u32 turn = 0;
};
