// Linear attention by chunks, after Yang, Kautz and Hatamizadeh (2024). In a
// chunk, let G[i][j] be the decay from token j to token i, `fromStart` that
// from the state S which enters it, and `toEnd` that to the state which leaves:
//
//   P = scale * G . Q K'                 on and below the diagonal
//   L = G . K K'                         below it
//   Y = (I + L * rate)^-1 L
//   R = V - fromStart * K S
//   D = R - Y * rate * R                 the errors; V without the delta rule
//   O = scale * fromStart * Q S + P * rate * D
//   S <- fromStart[last] * S + K' * toEnd * rate * D
//
// P and Y need no state, so `prepare` makes them for all chunks at once.

struct alignas(16) Gates {
  float fromStart[kChunk], toEnd[kChunk], rate[kChunk];
};

constexpr int kDecayed = kIsByFeature ? kChunk * kKeyDepth : kPack;
constexpr int kStateDecays = kIsByFeature ? kKeyDepth : 4;

// What the workspace holds for each chunk of each head. Tiles.h has its size.
struct Prepared {
  Gates gates;
  Element scores[kChunk * kChunk];
  Element corrections[kChunk * kChunk * kIsDelta + kPack];
  // With a decay for each feature, the gates hold none. In their place come the
  // queries and keys times `fromStart`, the keys times `toEnd`, and the decay
  // of the whole chunk.
  Element queries[kDecayed], keys[kDecayed], writers[kDecayed];
  float stateDecays[kStateDecays];
};

struct Chunk {
  // The blocks take all heads of a chunk, and then the next.
  static INLINE Chunk ofBlock() {
    return {int(blockIdx.x / kHeads / kChunkCount), int(blockIdx.x % kHeads),
            int(blockIdx.x / kHeads % kChunkCount)};
  }

  INLINE int countTokens(const Arguments &arguments) const {
    return min(int(shorten(arguments, kLength)) - index * kChunk, kChunk);
  }

  template <typename Tensor>
  INLINE auto *at(const Arguments &arguments, int token = 0) const {
    return Tensor::at(arguments, batch, index * kChunk + token, head);
  }

  // Features from `first` on, of a tensor with that many heads and features.
  template <typename Tensor, bool IsAligned, int Heads, int Size, int Columns>
  INLINE void load(Tile<kChunk, Columns> &tile, const Arguments &arguments,
                   int first) const {
    const Chunk shared{batch, head / (kHeads / Heads), index};
    tile.template load<Tensor::kSecondStride, IsAligned>(
        shared.at<Tensor>(arguments) + first, countTokens(arguments),
        Size - first);
  }
  template <int Columns>
  INLINE void loadQueries(Tile<kChunk, Columns> &tile,
                          const Arguments &arguments, int first = 0) const {
    load<Query, kIsQueryAligned, kKeyHeads, kKeySize>(tile, arguments, first);
  }
  template <int Columns>
  INLINE void loadKeys(Tile<kChunk, Columns> &tile, const Arguments &arguments,
                       int first = 0) const {
    load<Key, kIsKeyAligned, kKeyHeads, kKeySize>(tile, arguments, first);
  }

  INLINE i64 place() const {
    return (i64{batch} * kHeads + head) * kChunkCount + index;
  }
  INLINE Prepared &prepared(const Arguments &arguments) const {
    return reinterpret_cast<Prepared *>(Workspace::at(arguments))[place()];
  }

  int batch, head, index;
};

// The decays within a chunk. One that leaves nothing starts their sum anew, so
// that no token depends by a single bit on those before such a cut.
struct Decays {
  // Tokens past the last change nothing. A barrier must follow.
  INLINE void read(const Chunk &chunk, const Arguments &arguments) {
    constexpr float kLeastLogarithm = -104;
    const int own = threadIdx.x;
    if (own < kChunk) {
      const bool exists = own < chunk.countTokens(arguments);
      const float step =
          exists && !kIsByFeature ? widen(*chunk.at<Decay>(arguments, own)) : 0;
      steps[own] = step < kLeastLogarithm ? -infinity() : step;
      gates.rate[own] = exists ? widen(*chunk.at<Rate>(arguments, own)) : 0;
    }
    __syncthreads();
    if (own >= kChunk)
      return;
    float before = 0, after = 0;
    int cut = -1;
#pragma unroll 8
    for (int token = 0; token < kChunk; ++token) {
      const float step = steps[token];
      const bool cuts = token <= own && step == -infinity();
      cut = cuts ? token : cut;
      before = cuts ? 0 : token <= own ? before + step : before;
      after += token > own ? step : 0;
    }
    levels[own] = before;
    cuts[own] = cut;
    gates.fromStart[own] = cut < 0 ? expf(before) : 0;
    gates.toEnd[own] = expf(after);
  }

  INLINE float between(int from, int to) const {
    const float sum = levels[to] - levels[from];
    const float decay = sizeof(Element) == 2 ? quickExp(sum) : expf(sum);
    return from <= to && from >= cuts[to] ? decay : 0;
  }

  Gates gates;
  float steps[kChunk], levels[kChunk];
  int cuts[kChunk];
};

struct PrepareMemory {
  union {
    struct {
      Tile<kChunk, kKeyDepth> queries, keys;
    } tiles;
    alignas(16) float system[kChunk][kChunk + 4];
  };
  Decays decays;
};

// Says whether the chunk has any token.
INLINE bool loadChunk(PrepareMemory &shared, const Chunk &chunk,
                      const Arguments &arguments) {
  if (chunk.countTokens(arguments) <= 0)
    return false;
  chunk.loadQueries(shared.tiles.queries, arguments);
  chunk.loadKeys(shared.tiles.keys, arguments);
  shared.decays.read(chunk, arguments);
  awaitTiles();
  if (threadIdx.x < sizeof(Gates) / 16)
    reinterpret_cast<uint4 *>(&chunk.prepared(arguments).gates)[threadIdx.x] =
        reinterpret_cast<const uint4 *>(&shared.decays.gates)[threadIdx.x];
  return true;
}

// By forward substitution, with a column for each thread.
INLINE void solveCorrections(Element *to, const PrepareMemory &shared) {
  __syncthreads();
  if (threadIdx.x >= kChunk)
    return;
  float weighted[kChunk];
  UNROLL for (int row = 0; row < kChunk; ++row) {
    float sums[2] = {shared.system[row][threadIdx.x], 0};
    UNROLL for (int first = 0; first < row; first += 4) {
      float factors[4];
      loadPack(factors, &shared.system[row][first]);
      UNROLL for (int j = 0; j < 4; ++j)
        if (first + j < row)
          sums[j % 2] -= factors[j] * weighted[first + j];
    }
    const float solved = sums[0] + sums[1];
    narrow(to[row * kChunk + threadIdx.x], solved);
    weighted[row] = solved * shared.decays.gates.rate[row];
  }
}

