// The gradient scans forward to save a state for each chunk. On the way back,
// it computes a chunk's states again, in registers.

// Those of keys and then of queries, for each block and token.
INLINE float *partialSumsOf(const Arguments &arguments, i64 block, int token) {
  return Workspace::at(arguments) + kSavedStates +
         (block * kLength + token) * 2 * kFeatures;
}

// Adds up each feature over the channels of a warp.
INLINE void storeWarpSums(float *to, Features &terms) {
  EACH_IN_PACK
  UNROLL for (int mask = kLanes; mask < 32; mask *= 2)
      terms[j] += __shfl_xor_sync(kWholeWarp, terms[j], mask);
  if (threadIdx.x % 32 < kLanes)
    storePack(to + threadIdx.x % 32 * kWidth, terms);
}

INLINE void scanBack(const Scanner &scanner) {
  constexpr int kWarps = kThreads / 32;
  __shared__ __align__(16) float sums[kWarps][kChunk][2][kDepth];
  const Tokens &tokens = scanner.tokens;
  const int own = scanner.own, feature = scanner.feature;
  Features gradient = {}, ofDecays = {};
#pragma unroll 1
  for (int start = (scanner.length - 1) / kChunk * kChunk; start >= 0;
       start -= kChunk) {
    Features states[kChunk + 1];
    loadPack(states[0], scanner.savedAt(start));
    scanner.loadChunk<true>(start);
    UNROLL for (int token = 0; token < kChunk; ++token) {
      EACH_IN_PACK states[token + 1][j] = states[token][j];
      scanner.advance(states[token + 1], token);
    }
    UNROLL for (int token = kChunk - 1; token >= 0; --token) {
      const float input = tokens.inputs[token][own];
      const float step = tokens.steps[token][own];
      const float slope = tokens.slopes[token][own];
      Features ofKeys, ofQueries;
      float ofWritten = 0, ofStep = 0;
      EACH_IN_PACK {
        const float total =
            gradient[j] + slope * tokens.queries[token][feature + j];
        ofQueries[j] = slope * states[token + 1][j];
        ofKeys[j] = total * step * input;
        ofWritten += total * tokens.keys[token][feature + j];
        gradient[j] = total * scanner.keep(token, j);
        ofStep += gradient[j] * states[token][j] * scanner.decays[j];
        ofDecays[j] += gradient[j] * states[token][j] * step;
      }
      scanner.store<Result>(start + token, ofWritten * step);
      scanner.store<StepGradient>(start + token, ofStep + ofWritten * input);
      storeWarpSums(sums[threadIdx.x / 32][token][0], ofKeys);
      storeWarpSums(sums[threadIdx.x / 32][token][1], ofQueries);
    }
    __syncthreads();
    const int count = min(scanner.length - start, kChunk) * 2 * kFeatures;
    for (int index = threadIdx.x; index < count; index += kThreads) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < kWarps; ++warp)
        sum += sums[warp][index / kFeatures / 2][index / kFeatures % 2]
                   [index % kFeatures];
      partialSumsOf(scanner.arguments, blockIdx.x, start)[index] = sum;
    }
  }
  EACH_IN_PACK
    if (scanner.hasChannel() && feature + j < kFeatures)
      *DecayGradient::at(scanner.arguments, scanner.batch,
                         scanner.firstChannel + own, feature + j) = ofDecays[j];
}

INLINE void differentiate(const Arguments &arguments) {
  __shared__ Tokens tokens;
  const Scanner scanner(arguments, tokens);
  scanForward(scanner);
  scanBack(scanner);
}

INLINE void addBlocks(const Arguments &arguments) {
  const int index = globalThread() % (2 * kFeatures);
  const int token = globalThread() / (2 * kFeatures) % kLength;
  const int batch = globalThread() / (2 * kFeatures) / kLength;
  if (batch >= kBatch || token >= shorten(arguments, kLength))
    return;
  float sum = 0;
  for (int block = 0; block < kBlocks; ++block)
    sum += partialSumsOf(arguments, i64{batch} * kBlocks + block, token)[index];
  if (index < kFeatures)
    *KeyGradient::at(arguments, batch, token, index) = sum;
  else
    *QueryGradient::at(arguments, batch, token, index - kFeatures) = sum;
}
