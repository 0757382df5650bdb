// Gives the values of `dequantize` in format/Quantization.cpp, bit for bit.

INLINE float floatAt(const unsigned char *array, u64 index) {
  return __ldg(reinterpret_cast<const float *>(array) + index);
}

INLINE float scaleOf(const unsigned char *stored, u64 block) {
  if constexpr (!kHasGroups)
    return floatAt(stored + kScales, block);
  const float deviation =
      __fmul_rn(__ldg(kScaleBook + __ldg(stored + kScales + block)),
                floatAt(stored + kGroupScales, block / kScaleGroup));
  return deviation + floatAt(stored + kMeanScale, 0);
}

// A thread asks for all its packs before it needs the first.
INLINE void dequantize(const Arguments &arguments) {
  using Codes = Pack<unsigned char, kIsInt8 ? kWidth : (kWidth + 1) / 2>;
  const unsigned char *stored = Stored::at(arguments);
  __shared__ float book[16];
  if (!kIsInt8 && threadIdx.x < 16)
    book[threadIdx.x] = floatAt(stored + kBook, threadIdx.x);
  u64 first[kChunks];
  Codes codes[kChunks];
  float scale[kChunks];
  EACH_CHUNK {
    first[k] =
        ((u64{blockIdx.x} * kChunks + k) * kThreads + threadIdx.x) * kWidth;
    const u64 at = first[k] < kCount ? first[k] : 0;
    codes[k] =
        *reinterpret_cast<const Codes *>(stored + (kIsInt8 ? at : at / 2));
    scale[k] = scaleOf(stored, at / kBlockSize);
  }
  __syncthreads();
  EACH_CHUNK {
    float weights[kWidth];
    EACH_IN_PACK {
      const unsigned char code = codes[k].values[kIsInt8 ? j : j / 2];
      const bool isLow = (kWidth == 1 ? first[k] : j) % 2;
      weights[j] = kIsInt8
                       ? static_cast<signed char>(code) * scale[k] * kInt8Step
                       : book[isLow ? code % 16 : code / 16] * scale[k];
    }
    if (first[k] < kCount)
      storePack(Result::at(arguments) + first[k], weights);
  }
}
