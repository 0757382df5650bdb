// Each channel has kLanes threads, which hold kWidth features of its state
// each, and go through the tokens in order. A block reads kChunk tokens at a
// time.

constexpr int kBlockChannels = kThreads / kLanes;
constexpr int kDepth = kLanes * kWidth;
constexpr int kChunkCount = (kLength + kChunk - 1) / kChunk;
using Features = float[kWidth];

// Whatever lies past the last token, channel or feature is zero.
struct Tokens {
  float inputs[kChunk][kBlockChannels], steps[kChunk][kBlockChannels];
  float slopes[kChunk][kBlockChannels];
  alignas(16) float keys[kChunk][kDepth];
  alignas(16) float queries[kChunk][kDepth];
  bool starts[kChunk];
};

struct Scanner {
  INLINE Scanner(const Arguments &arguments, Tokens &tokens)
      : arguments(arguments), tokens(tokens), batch(blockIdx.x / kBlocks),
        firstChannel(blockIdx.x % kBlocks * kBlockChannels),
        own(threadIdx.x / kLanes), feature(threadIdx.x % kLanes * kWidth),
        length(shorten(arguments, kLength)) {
    EACH_IN_PACK decays[j] =
        hasChannel() && feature + j < kFeatures
            ? widen(*Decay::at(arguments, firstChannel + own, feature + j))
            : 0;
  }

  INLINE bool hasChannel() const { return firstChannel + own < kChannels; }

  template <typename Tensor, int Columns>
  INLINE void load(float (&to)[kChunk][Columns], int start, int first,
                   int end) const {
    UNROLL for (int base = 0; base < kChunk * Columns; base += kThreads) {
      const int row = (base + threadIdx.x) / Columns;
      const int column = (base + threadIdx.x) % Columns;
      if (row < kChunk)
        to[row][column] =
            start + row < length && first + column < end
                ? widen(*Tensor::at(arguments, batch, start + row, first + column))
                : 0;
    }
  }

  template <bool WithSlopes>
  INLINE void loadChunk(int start) const {
    __syncthreads();
    load<Input>(tokens.inputs, start, firstChannel, kChannels);
    load<Step>(tokens.steps, start, firstChannel, kChannels);
    if constexpr (WithSlopes)
      load<OutputGradient>(tokens.slopes, start, firstChannel, kChannels);
    load<Key>(tokens.keys, start, 0, kFeatures);
    load<Query>(tokens.queries, start, 0, kFeatures);
    if (const int token = start + threadIdx.x; threadIdx.x < kChunk)
      tokens.starts[threadIdx.x] =
          token < length && *Positions::at(arguments, batch, token) <= 0;
    __syncthreads();
  }

  // The share of a feature that outlasts a token.
  INLINE float keep(int token, int j) const {
    const float exponent = tokens.steps[token][own] * decays[j];
    return tokens.starts[token]              ? 0
           : sizeof(Input::Element) == 2 ? quickExp(exponent)
                                             : expf(exponent);
  }

  INLINE void advance(Features &state, int token) const {
    const float written = tokens.steps[token][own] * tokens.inputs[token][own];
    EACH_IN_PACK state[j] =
        keep(token, j) * state[j] + written * tokens.keys[token][feature + j];
  }

  // The sum over the channel's lanes.
  template <typename Tensor>
  INLINE void store(int token, float term) const {
    const float sum = reduceThreads<kLanes>(term, Sum());
    if (feature == 0 && token < length && hasChannel())
      narrow(*Tensor::at(arguments, batch, token, firstChannel + own), sum);
  }

  INLINE float *savedAt(int start) const {
    return Workspace::at(arguments) +
           ((i64{blockIdx.x} * kChunkCount + start / kChunk) * kThreads +
            threadIdx.x) * kWidth;
  }

  const Arguments &arguments;
  Tokens &tokens;
  int batch, firstChannel, own, feature, length;
  Features decays;
};

INLINE void scanForward(const Scanner &scanner) {
  Features state = {};
#pragma unroll 1
  for (int start = 0; start < scanner.length; start += kChunk) {
    if constexpr (kIsGradient)
      storePack(scanner.savedAt(start), state);
    scanner.loadChunk<false>(start);
    UNROLL for (int token = 0; token < kChunk; ++token) {
      scanner.advance(state, token);
      float output = 0;
      EACH_IN_PACK output +=
          state[j] * scanner.tokens.queries[token][scanner.feature + j];
      if constexpr (!kIsGradient)
        scanner.store<Result>(start + token, output);
    }
  }
}

INLINE void scan(const Arguments &arguments) {
  __shared__ Tokens tokens;
  scanForward(Scanner(arguments, tokens));
}
