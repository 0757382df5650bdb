// A tile of the dropout mask. The block draws it together, since one draw
// serves 8 keys and no thread holds as many neighbours. There are two in turn,
// since one warp may draw while another still reads.
template <int Queries, int Keys>
struct Keeps {
  // Each thread makes one word, whose halves have the even and the odd keys.
  static constexpr int kKeysPerWord = Queries * Keys / kThreads;
  static constexpr int kWords = Keys / kKeysPerWord;
  static constexpr u32 kTopBits = 0x80008000;
  static constexpr bool kHasShortCounter =
      kQueries * kDrawsPerQuery < 1LL << 34;

  INLINE void draw(i64 randomKey, u32 firstQuery, u32 firstKey) {
    if constexpr (kDropThreshold > 0) {
      const u32 thread = threadIdx.x % kThreads;
      const u64 first =
          (firstQuery + thread / kWords) * u64{kDrawsPerQuery / 8} +
          (firstKey + thread % kWords * kKeysPerWord) / 8;
      u32 kept = 0;
    UNROLL for (int eight = 0; eight < kKeysPerWord / 8; ++eight) {
        const u64 counter = first + eight;
        const Draws draws(randomKey, kHasShortCounter ? u32(counter) : counter);
        UNROLL for (int pair = 0; pair < 4; ++pair)
          kept = (kept >> 1) + compare(draws.pairAt(pair));
      }
      turn ^= 1;
      words()[thread] = kept;
    }
  }

  // Without kGain, which the sums take at their end.
  INLINE float keep(float x, u32 query, u32 key) const {
    if constexpr (kDropThreshold == 0)
      return x;
    const u32 bit = (32 - kKeysPerWord + key % kKeysPerWord) / 2 + key % 2 * 16;
    return words()[query * kWords + key / kKeysPerWord] & 1U << bit ? x : 0;
  }

private:
  // Sets the top bit of each half that reaches the threshold.
  static INLINE u32 compare(u32 pair) {
    constexpr u32 kKept = kDropThreshold < 0x10000 ? kTopBits : 0;
    const u32 rest = (pair | kTopBits) - u32{kDropThreshold % 0x8000} * 0x10001;
    return (kDropThreshold < 0x8000 ? pair | rest : pair & rest) & kKept;
  }

  INLINE u32 *words() const {
    __shared__ __align__(16) u32 tiles[2][kThreads];
    return tiles[turn];
  }

  u32 turn = 0;
};
