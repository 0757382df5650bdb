// `packed` elements can be read 16 bytes at a time.
template <typename T>
INLINE float sumSquares(const void *address, u64 count, u64 packed) {
  const T *data = static_cast<const T *>(address);
  float sum = 0;
  for (u64 i = globalThread() * 8; i < packed; i += kBlocks * kThreads * 8) {
    float values[8];
    loadPack(values, data + i);
  UNROLL for (int j = 0; j < 8; ++j) sum += values[j] * values[j];
  }
  for (u64 i = packed + globalThread(); i < count; i += kBlocks * kThreads)
    sum += widen(data[i]) * widen(data[i]);
  return sum;
}

// Every block takes a share of every tensor.
KERNEL NAME_partial(const Arguments arguments) {
  float sum = 0;
  for (int i = 0; i < kTensors; ++i) {
    const void *data = arguments.at[i];
    if (kTypes[i] == kBf16)
      sum += sumSquares<bf16>(data, kCounts[i], kPacked[i]);
    else if (kTypes[i] == kF16)
      sum += sumSquares<f16>(data, kCounts[i], kPacked[i]);
    else
      sum += sumSquares<float>(data, kCounts[i], kPacked[i]);
  }
  sum = reduceThreads<kThreads>(sum, Sum());
  if (threadIdx.x == 0)
    Partials::at(arguments)[blockIdx.x] = sum;
}

KERNEL NAME_total(Arguments arguments) {
  float sum = 0;
  for (int i = threadIdx.x; i < kBlocks; i += kThreads)
    sum += Partials::at(arguments)[i];
  sum = reduceThreads<kThreads>(sum, Sum());
  if (threadIdx.x == 0)
    *Result::at(arguments) = sum;
}
