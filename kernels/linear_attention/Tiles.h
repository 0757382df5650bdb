#ifndef MEMOPT_KERNELS_LINEAR_ATTENTION_TILES_H
#define MEMOPT_KERNELS_LINEAR_ATTENTION_TILES_H

#include "kernels/linear_attention/Contract.h"

#include <algorithm>

namespace memopt {

/// The sizes of the GPU's kernels: the longest chunk that fits the card, since
/// the gradient saves two states for each. The bytes here are those of the
/// structs in the .cu files, which assert it.
struct LinearTiles {
  explicit LinearTiles(const LinearAttentionForm &form)
      : form(form), keyDepth(ceilDiv(form.keySize, 16) * 16) {
    // Without tensor cores, or with a decay for each feature, the pairs of a
    // long chunk cost too much. With a wide state, its strips would not fit the
    // registers.
    chunk = form.mmaDepth > 0 && !form.isByFeature && keyDepth <= 192 ? 64 : 32;
    while (chunk > 16 && std::max({measurePrepare(), measureStage(),
                                   measureGradients()}) > form.sharedBytes)
      chunk /= 2;
    stages = 2 * measureStage() <= form.sharedBytes ? 2 : 1;
    valueDepth = ceilDiv(form.valueSize, chunk) * chunk;
  }

  int64_t threads() const { return 2 * chunk; }
  int64_t countChunks() const { return ceilDiv(form.length, chunk); }
  int64_t countChunkBlocks() const {
    return form.batch * form.heads * countChunks();
  }
  int64_t countSweepBlocks() const {
    return (form.isGradient ? 2 : 1) * form.batch * form.heads * valueDepth /
           chunk;
  }

  /// Of shared memory.
  int64_t measurePrepare() const {
    return std::max(2 * measureTile(keyDepth), measureFloats()) +
           measureVectors(6) + (form.isByFeature ? measureFloats() : 0);
  }
  int64_t measureStage() const {
    return 2 * measureTile(keyDepth) + 3 * measureTile(chunk) +
           measureVectors(3) +
           (form.isByFeature ? measureTile(keyDepth) + 4 * keyDepth
                             : measureTile(keyDepth) / chunk + 16);
  }
  int64_t measureGradients() const {
    return 7 * measureTile(chunk) + measureVectors(7) +
           (form.isByFeature ? 3 * measureFloats() : measureVectors(2) + 16);
  }

  /// Of the workspace, for each chunk of each head.
  int64_t measurePrepared() const {
    const int64_t decayed =
        form.isByFeature ? keyDepth * (3 * chunk * sizeOf(form.dtype) + 4) : 64;
    return measureVectors(3) + 16 + decayed +
           (form.isDelta ? 2 : 1) * chunk * chunk * sizeOf(form.dtype);
  }
  int64_t measureSaved() const {
    return 2 * valueDepth * (keyDepth + chunk) * sizeOf(form.dtype);
  }
  int64_t measureWorkspace() const {
    return checkedProduct(countChunkBlocks(),
                          measurePrepared() +
                              (form.isGradient ? measureSaved() : 0));
  }

  LinearAttentionForm form;
  /// The sizes of keys and values, padded with zeros.
  int64_t keyDepth = 0;
  int64_t valueDepth = 0;
  /// In tokens. A tile has as many value features.
  int64_t chunk = 0;
  int64_t stages = 1;

private:
  int64_t measureTile(int64_t columns) const {
    return chunk * (columns * sizeOf(form.dtype) + 16);
  }
  int64_t measureFloats() const { return 4 * chunk * (chunk + 4); }
  int64_t measureVectors(int64_t count) const { return count * chunk * 4; }
};

} // namespace memopt

#endif
