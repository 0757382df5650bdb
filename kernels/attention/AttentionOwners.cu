// Which block works on which tile of queries or keys.

// A tile with many partners would finish alone, so a cluster of `Parts` blocks
// shares out the steps of each of a head's first `Shared` tiles. Those are the
// tiles at the two ends, where global tokens lie, or all. Without clusters,
// each tile has one block. The idle ones come last, or the busy ones would all
// fall to the same few multiprocessors.
//
// Tiles with the most partners go first. The others go head by head, whose
// partners then stay in the cache. Packed rows come longest first, so their
// tiles go in their order.
template <int Heads, int Positions, bool LastFirst, u32 Parts, u32 Shared>
struct Owner {
  static constexpr u32 kTiles = (Positions + kOwn - 1) / kOwn;
  static constexpr u32 kAllHeads = kBatch * Heads;
  static constexpr bool kIsSparse = kWindow > 0 || kBlockSize > 0;
  static constexpr u32 kUrgent = kCausal || kTiles <= 2 ? kTiles
                                 : kIsSparse            ? 2
                                                        : 0;
  static constexpr u32 kOthers = kTiles > kUrgent ? kTiles - kUrgent : 1;
  static constexpr u32 kSharingBlocks = Shared * kAllHeads * Parts;
  static constexpr bool kHasClusters = USES_WARP_GROUPS && Parts > 1;

  INLINE explicit Owner(const Arguments &arguments) {
    if constexpr (kIsPacked)
      placeInPackedRow(arguments);
    else
      placeInPaddedRow();
  }

  INLINE void placeInPackedRow(const Arguments &arguments) {
    head = blockIdx.x % Heads;
    int tile = blockIdx.x / Heads % u32{kPackedTiles};
    isIdle = !findRow<kOwn>(row, arguments,
                            blockIdx.x / Heads / u32{kPackedTiles}, tile);
    first = kOwn * (LastFirst ? (row.length - 1) / int{kOwn} - tile : tile);
  }

  INLINE void placeInPaddedRow() {
    isIdle = Parts > 1 && index() >= kTiles * kAllHeads;
    const u32 later = index() - kUrgent * kAllHeads;
    const bool isUrgent = index() < kUrgent * kAllHeads;
    const u32 turn = isUrgent ? index() / kAllHeads : kUrgent + later % kOthers;
    const u32 ofAll = isUrgent ? index() % kAllHeads : later / kOthers;
    row = Row::padded(ofAll / Heads);
    head = ofAll % Heads;
    first =
        kOwn * (LastFirst ? kTiles - 1 - turn : (turn + kTiles - 1) % kTiles);
  }

  // Whether this block stores the tile's results.
  static INLINE bool leads() { return !isShared() || blockIdx.x % Parts == 0; }
  static INLINE bool takes(int firstOfStep) {
    return !isShared() ||
           u32(firstOfStep) / kStep % Parts == blockIdx.x % Parts;
  }

  // Combines each thread's values with those of the same thread in the tile's
  // other blocks, in a fixed order. Unless `ForAll`, only the leader gets them.
  template <bool ForAll, int Packs, typename Scratch, typename Combine>
  static INLINE void join(float (&values)[Packs][4], Scratch &scratch,
                         Combine combine) {
    if constexpr (kHasClusters) {
      static_assert(sizeof(scratch) >= sizeof(values) * kThreads);
      if (!isShared())
        return;
      float *own = reinterpret_cast<float *>(&scratch) + 4 * thread();
    UNROLL for (int pack = 0; pack < Packs; ++pack)
        storePack(own + pack * 4 * kThreads, values[pack]);
      awaitCluster();
#pragma unroll 1
      for (u32 part = 1; part < Parts && (ForAll || leads()); ++part) {
        const float *other = findInBlock(own, (blockIdx.x + part) % Parts);
        UNROLL for (int pack = 0; pack < Packs; ++pack) {
          float theirs[4];
          loadPack(theirs, other + pack * 4 * kThreads);
          UNROLL for (int e = 0; e < 4; ++e)
            values[pack][e] = combine(values[pack][e], theirs[e]);
        }
      }
      awaitCluster();
    }
  }

  Row row;
  int head, first;
  bool isIdle;

private:
  static INLINE bool isShared() {
    return kHasClusters && (Shared == kTiles || blockIdx.x < kSharingBlocks);
  }
  static INLINE u32 index() {
    if (!kHasClusters)
      return blockIdx.x;
    return isShared() ? blockIdx.x / Parts
                      : blockIdx.x - kSharingBlocks + Shared * kAllHeads;
  }

  static INLINE void awaitCluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
  static INLINE const float *findInBlock(const float *own, u32 part) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(part));
    return own;
  }
};

using QueryOwner = Owner<kHeads, kQueries, kCausal, kParts, kSharedTiles>;
using KeyOwner = Owner<kKeyHeads, kKeys, false, kParts, kSharedTiles>;

#undef CLUSTER
#if USES_WARP_GROUPS
#define CLUSTER(blocks) __cluster_dims__(blocks)
#else
#define CLUSTER(blocks)
#endif
