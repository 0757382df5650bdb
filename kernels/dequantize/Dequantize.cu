// A thread asks for all its packs before it needs the first.
INLINE void dequantize(const Arguments &arguments) {
  using Runs = encoded::RunDecoder<kWidth>;
  const unsigned char *stored = Stored::at(arguments);
  u64 first[kChunks];
  Runs::Codes codes[kChunks];
  EACH_CHUNK {
    first[k] =
        ((u64{blockIdx.x} * kChunks + k) * kThreads + threadIdx.x) * kWidth;
    codes[k] = Runs::fetchAt(stored, first[k] < kCount ? first[k] : 0);
  }
  const Runs decoder(stored);
  __syncthreads();
  EACH_CHUNK {
    float weights[kWidth];
    decoder.decode(codes[k], weights);
    if (first[k] < kCount)
      storePack(Result::at(arguments) + first[k], weights);
  }
}
