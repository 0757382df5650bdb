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
// P and Y need no state, so this file makes them for all chunks at once.

struct alignas(16) Gates {
  float fromStart[kChunk], toEnd[kChunk], rate[kChunk];
};

// What the workspace holds for each chunk of each head. Tiles.h has its size.
struct Prepared {
  Gates gates;
  Element scores[kChunk * kChunk];
  Element corrections[kChunk * kChunk * kIsDelta + kPack];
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
      const float step = exists ? widen(*chunk.at<Decay>(arguments, own)) : 0;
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

// By forward substitution, with a column for each thread.
INLINE void solveCorrections(Element *to, const PrepareMemory &shared) {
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

INLINE void prepare(const Arguments &arguments) {
  const Chunk chunk = Chunk::ofBlock();
  if (chunk.countTokens(arguments) <= 0)
    return;
  PrepareMemory &shared = viewShared<PrepareMemory>();
  auto &[queries, keys] = shared.tiles;
  const Decays &decays = shared.decays;
  chunk.loadQueries(queries, arguments);
  chunk.loadKeys(keys, arguments);
  shared.decays.read(chunk, arguments);
  awaitTiles();

  Prepared &prepared = chunk.prepared(arguments);
  if (threadIdx.x < sizeof(Gates) / 16)
    reinterpret_cast<uint4 *>(&prepared.gates)[threadIdx.x] =
        reinterpret_cast<const uint4 *>(&decays.gates)[threadIdx.x];
  Strip<kChunk> scores;
  addProduct(scores, queries.plain(), keys.plain());
  forEach(scores, [&](float &score, int row, int column) {
    score *= kScale * decays.between(column, row);
  });
  storeStrip<kChunk>(prepared.scores, scores);

  if constexpr (kIsDelta) {
    Strip<kChunk> overlaps;
    addProduct(overlaps, keys.plain(), keys.plain());
    __syncthreads();
    forEach(overlaps, [&](float &overlap, int row, int column) {
      shared.system[row][column] =
          column < row ? overlap * decays.between(column, row) : 0;
    });
    __syncthreads();
    if (threadIdx.x < kChunk)
      solveCorrections(prepared.corrections, shared);
  }
}
