// The products of tiles, by each warp for itself.

#if !USES_WARP_GROUPS
constexpr bool kUsesMma =
    kMmaDepth > 0 && __CUDA_ARCH__ >= (kIsBf16 ? 800 : 750);

// These products end before they return.
template <typename... Strips>
INLINE void awaitProducts(Strips &...) {}

template <bool Transposed>
INLINE void loadRows(u32 (&to)[4], const Element *row) {
  loadMatrices<Transposed>(to, __cvta_generic_to_shared(row));
}

// own * other', of which `Size` columns are not zero.
template <int Size, int Depth>
INLINE Strip<kStep> multiplyRows(const Tile<kOwn, Depth> &own,
                                 const Tile<kStep, Depth> &other) {
  Strip<kStep> sums;
  if constexpr (kUsesMma) {
  UNROLL for (int k = 0; k < Size; k += 16) {
      u32 a[4], b[4];
      loadRows<false>(
          a, own.at(firstRowOfWarp() + lane() % 16, k + lane() / 16 * 8));
      UNROLL for (int n = 0; n < kStep / 8; n += 2) {
        loadRows<false>(b, other.at(n * 8 + lane() % 8 + lane() / 16 * 8,
                                        k + lane() / 8 % 2 * 8));
        multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n], a, b[0], b[1]);
        multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n + 1], a, b[2], b[3]);
      }
    }
  } else {
#pragma unroll 1
    for (int k = 0; k < Size; k += 4) {
      EACH_OF(kStep) {
        float a[4], b[4];
        loadPack(a, own.at(rowOf(e), k));
        loadPack(b, other.at(columnOf(n, e), k));
        UNROLL for (int j = 0; j < 4; ++j) sums.at[n][e] += a[j] * b[j];
      }
    }
  }
  return sums;
}

// sums += weights * this slice of other
template <int Width>
INLINE void mixRows(Strip<Width> &sums, const Strip<kStep> &weights,
                    const Tile<kStep, Width * kSlices> &other) {
  const u32 first = slice() * Width;
  if constexpr (kUsesMma) {
    UNROLL for (int k = 0; k < kStep / 8; k += 2) {
      u32 a[4], b[4];
      packOperand(a, weights, k);
      UNROLL for (int n = 0; n < Width / 8; n += 2) {
        loadRows<true>(
            b, other.at(k * 8 + lane() % 16, first + n * 8 + lane() / 16 * 8));
        multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n], a, b[0], b[1]);
        multiplyAdd<kIsBf16, kMmaDepth>(sums.at[n + 1], a, b[2], b[3]);
      }
    }
  } else {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      UNROLL for (int k = 0; k < kStep / 4; ++k) {
        float a[2], b[2];
        UNROLL for (int row = 0; row < 2; ++row)
          a[row] = __shfl_sync(kWholeWarp, weights.at[k / 2][2 * row + k % 2],
                               holder, 4);
        EACH_OF(Width) {
          loadPack(b,
                   other.at(k / 2 * 8 + 2 * holder + k % 2, first + columnOf(n, 0)));
          sums.at[n][e] += a[e / 2] * b[e % 2];
        }
      }
    }
  }
}

#endif
