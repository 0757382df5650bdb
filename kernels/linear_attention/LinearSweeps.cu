// Carries a state, or its gradient, through the chunks of a head. No value
// feature meets another, so a warp keeps 16 of them in its registers, as rows
// of the transposed state. All strips here have a value feature for each row.

// What the gradient's workspace also holds for each chunk, in those rows.
struct Saved {
  Element state[kValueDepth * kKeyDepth],
      stateGradient[kValueDepth * kKeyDepth];
  // The gradient is that of the errors once the rate has scaled them.
  Element errors[kValueDepth * kChunk], errorGradient[kValueDepth * kChunk];
};

INLINE Saved &savedOf(const Chunk &chunk, const Arguments &arguments) {
  Prepared *prepared = reinterpret_cast<Prepared *>(Workspace::at(arguments));
  return reinterpret_cast<Saved *>(prepared + i64{kBatch} * kHeads *
                                                  kChunkCount)[chunk.place()];
}

template <bool IsByFeature>
struct StageOf {
  // The keys by which tokens write the state.
  INLINE const auto &writers() const {
    if constexpr (IsByFeature)
      return decayedWriters;
    else
      return keys;
  }

  Tile<kChunk, kKeyDepth> queries, keys;
  // Of the values, or of the output's gradient.
  Square features;
  Square scores, corrections;
  Gates gates;
  Tile<kIsByFeature ? kChunk : 1, kKeyDepth> decayedWriters;
  float stateDecays[kStateDecays];
};

using Stage = StageOf<kIsByFeature>;

enum class Job { Output, States, Gradients };

template <Job Task>
struct Sweep {
  static constexpr bool kIsReverse = Task == Job::Gradients;
  static constexpr int kSlices = kValueDepth / kChunk;

  INLINE Sweep(const Arguments &arguments, u32 block)
      : arguments(arguments), batch(block / kSlices / kHeads),
        head(block / kSlices % kHeads), first(block % kSlices * kChunk) {}

  INLINE void run() {
    Stage *stages = viewShared<Stage[kStages]>();
    const int count = (shorten(arguments, kLength) + kChunk - 1) / kChunk;
    const auto chunkOf = [&](int turn) {
      return Chunk{batch, head, kIsReverse ? count - 1 - turn : turn};
    };
    if constexpr (kIsReverse)
      loadState<LastStateGradient, kLastStateGradientStride>();
    else
      loadState<FirstState, kFirstStateStride>();
    // With two stages, a chunk arrives while the one before it is used.
#pragma unroll 1
    for (int turn = 1 - kStages; turn < count; ++turn) {
      const int ahead = turn + kStages - 1;
      awaitTiles();
      if (ahead < count)
        load(stages[ahead % kStages], chunkOf(ahead));
      if constexpr (kStages == 1)
        awaitTiles();
      if (turn < 0)
        continue;
      if constexpr (kIsReverse)
        stepBack(stages[turn % kStages], chunkOf(turn));
      else
        step(stages[turn % kStages], chunkOf(turn));
    }
    if constexpr (Task != Job::States)
      forEach(state, [&](float &element, int value, int key) {
        if (first + value < kValueSize && key < kKeySize)
          FinalState::at(arguments, batch, head, key)[first + value] = element;
      });
  }

private:
  template <typename Tensor, i64 Stride>
  INLINE void loadState() {
    forEach(state, [&](float &element, int value, int key) {
      if (first + value < kValueSize && key < kKeySize)
        element = widen(
            Tensor::at(arguments, batch, head, key)[(first + value) * Stride]);
    });
  }

  INLINE void load(Stage &stage, const Chunk &chunk) const {
    const Prepared &prepared = chunk.prepared(arguments);
    if constexpr (kIsByFeature) {
      if constexpr (kIsDelta)
        stage.keys.load<kKeyDepth>(prepared.keys);
      stage.decayedWriters.load<kKeyDepth>(prepared.writers);
      for (int first = threadIdx.x * 4; first < kKeyDepth;
           first += kThreads * 4)
        copyPack(stage.stateDecays + first, prepared.stateDecays + first, true);
    } else {
      chunk.loadKeys(stage.keys, arguments);
    }
    if constexpr (kIsReverse)
      chunk.load<OutputGradient, kIsOutputGradientAligned, kHeads, kValueSize>(
          stage.features, arguments, first);
    else
      chunk.load<Value, kIsValueAligned, kHeads, kValueSize>(stage.features,
                                                             arguments, first);
    if constexpr (Task != Job::States) {
      if constexpr (kIsByFeature)
        stage.queries.load<kKeyDepth>(prepared.queries);
      else
        chunk.loadQueries(stage.queries, arguments);
      stage.scores.load<kChunk>(prepared.scores);
    }
    if constexpr (kIsDelta)
      stage.corrections.load<kChunk>(prepared.corrections);
    if (threadIdx.x < sizeof(Gates) / 16)
      copyPack(reinterpret_cast<uint4 *>(&stage.gates) + threadIdx.x,
               reinterpret_cast<const uint4 *>(&prepared.gates) + threadIdx.x,
               true);
  }

  static INLINE Strip<kChunk> weigh(Strip<kChunk> strip, const float *weights,
                                   float factor = 1) {
    forEach(strip, [&](float &element, int, int token) {
      element *= factor * weights[token];
    });
    return strip;
  }

  static INLINE void addFeatures(Strip<kChunk> &strip, const Stage &stage) {
    forEach(strip, [&](float &element, int value, int token) {
      element += widen(stage.features.at[token][value]);
    });
  }

  INLINE void decayState(const Stage &stage) {
    forEach(state, [&](float &element, int, int key) {
      element *= kIsByFeature ? stage.stateDecays[key]
                              : stage.gates.fromStart[kChunk - 1];
    });
  }

  // To the output, or to the gradient of the values.
  INLINE void storeFeatures(Strip<kChunk> &strip, const Chunk &chunk) const {
    const int tokens = chunk.countTokens(arguments);
    Element *own =
        chunk.at<Result>(arguments, columnOf(0, 0)) + first + rowOf(0);
    forEach(strip, [&](float &element, int value, int token) {
      if (token < tokens &&
          (kValueSize == kValueDepth || first + value < kValueSize))
        narrow(own[(token - columnOf(0, 0)) * Result::kSecondStride +
                   (value - rowOf(0))],
               element);
    });
  }

  // Keeps the compiler from mixing a part with its neighbours, for which it
  // would hold the state twice, and spill. It cannot know that this loop has
  // one turn.
  template <typename Part>
  static INLINE void apart(Part part) {
    u32 turns = gridDim.y;
#pragma unroll 1
    do
      part();
    while (--turns > 0);
  }

  INLINE void step(const Stage &stage, const Chunk &chunk) {
    const Gates &gates = stage.gates;
    Strip<kChunk> errors, output;
    apart([&] {
      if constexpr (Task == Job::States)
        storeStrip<kKeyDepth>(
            savedOf(chunk, arguments).state + first * kKeyDepth, state);
      if constexpr (kIsDelta) {
        addProduct(errors, state, stage.keys.plain());
        errors = weigh(errors, gates.fromStart, -1);
      }
      addFeatures(errors, stage);
      if constexpr (kIsDelta)
        addProduct(errors, weigh(errors, gates.rate, -1),
                   stage.corrections.plain());
    });
    if constexpr (Task == Job::States)
      storeStrip<kChunk>(savedOf(chunk, arguments).errors + first * kChunk,
                         errors);
    const Strip<kChunk> written = weigh(errors, gates.rate);
    if constexpr (Task != Job::States) {
      apart([&] { addProduct(output, state, stage.queries.plain()); });
      apart([&] {
        output = weigh(output, gates.fromStart, kScale);
        addProduct(output, written, stage.scores.plain());
        storeFeatures(output, chunk);
      });
    }
    apart([&] {
      decayState(stage);
      addProduct(state, weigh(written, gates.toEnd),
                 stage.writers().transposed());
    });
  }
  INLINE void stepBack(const Stage &stage, const Chunk &chunk) {
    const Gates &gates = stage.gates;
    Saved &saved = savedOf(chunk, arguments);
    storeStrip<kKeyDepth>(saved.stateGradient + first * kKeyDepth, state);
    Strip<kChunk> written, output;
    apart([&] { addProduct(written, state, stage.writers().plain()); });
    written = weigh(written, gates.toEnd);
    addFeatures(output, stage);
    addProduct(written, output, stage.scores.transposed());
    apart([&] {
      decayState(stage);
      addProduct(state, weigh(output, gates.fromStart, kScale),
                 stage.queries.transposed());
    });
    if constexpr (kIsDelta)
      addProduct(written, weigh(written, gates.rate, -1),
                 stage.corrections.transposed());
    storeStrip<kChunk>(saved.errorGradient + first * kChunk, written);
    Strip<kChunk> values = weigh(written, gates.rate);
    storeFeatures(values, chunk);
    if constexpr (kIsDelta)
      addProduct(state, weigh(values, gates.fromStart, -1),
                 stage.keys.transposed());
  }

  const Arguments &arguments;
  int batch, head;
  // The block's first value feature.
  int first;
  Strip<kKeyDepth> state;
};

// Neither of the gradient's two sweeps needs the other, so they run side by
// side.
INLINE void sweep(const Arguments &arguments) {
  if constexpr (!kIsGradient)
    Sweep<Job::Output>(arguments, blockIdx.x).run();
  else if (blockIdx.x % 2 == 0)
    Sweep<Job::Gradients>(arguments, blockIdx.x / 2).run();
  else
    Sweep<Job::States>(arguments, blockIdx.x / 2).run();
}
