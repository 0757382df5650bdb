// Of the chunk that starts at `first`. `packed` elements can be read 16 bytes
// at a time.
template <typename T>
INLINE float sumSquares(const void *address, u64 first, u64 count, u64 packed) {
  const T *data = static_cast<const T *>(address);
  float sum = 0;
  if (first + kChunkSize <= packed) {
    constexpr int kWidth = 16 / sizeof(T);
  UNROLL for (int start = 0; start < kChunkSize; start += kThreads * kWidth) {
      float values[kWidth];
      loadOnce(values, data + first + start + threadIdx.x * kWidth);
      EACH_IN_PACK sum += values[j] * values[j];
    }
    return sum;
  }
#pragma unroll 8
  for (u64 i = first + threadIdx.x; i < min(count, first + u64{kChunkSize}); i += kThreads)
    sum += widen(data[i]) * widen(data[i]);
  return sum;
}

// The blocks take the chunks of all tensors in turn, each tensor from its end.
INLINE void partial(const Arguments &arguments) {
  float sum = 0;
  int i = 0;
  for (u64 chunk = blockIdx.x; chunk < kFirstChunks[kTensors]; chunk += kBlocks) {
    while (kFirstChunks[i + 1] <= chunk)
      i += i + 16 < kTensors && kFirstChunks[i + 16] <= chunk ? 16 : 1;
    const void *data = arguments.at[i];
    const u64 first = (kFirstChunks[i + 1] - 1 - chunk) * kChunkSize;
    if (kTypes[i] == kBf16)
      sum += sumSquares<bf16>(data, first, kCounts[i], kPacked[i]);
    else if (kTypes[i] == kF16)
      sum += sumSquares<f16>(data, first, kCounts[i], kPacked[i]);
    else
      sum += sumSquares<float>(data, first, kCounts[i], kPacked[i]);
  }
  sum = reduceThreads<kThreads>(sum, Sum());
  if (threadIdx.x == 0)
    Partials::at(arguments)[blockIdx.x] = sum;
}

INLINE void total(const Arguments &arguments) {
  float sum = 0;
  for (int i = threadIdx.x; i < kBlocks; i += kThreads)
    sum += Partials::at(arguments)[i];
  sum = reduceThreads<kThreads>(sum, Sum());
  if (threadIdx.x == 0)
    *Result::at(arguments) = sum;
}
