#ifndef MEMOPT_KERNELS_ATTENTION_TILES_H
#define MEMOPT_KERNELS_ATTENTION_TILES_H

// The sizes of the tiled kernels, which follow from a card's registers and its
// shared memory.

#include "kernels/attention/Contract.h"

#include <algorithm>
#include <optional>

namespace memopt {

/// One kernel. A block owns `own` queries or keys, and meets the other side
/// `step` at a time.
struct AttentionTiles {
  /// What it computes: the output, or some of the gradients.
  enum class Job : uint8_t { Output, Queries, KeysAndValues, Keys, Values };

  /// The columns of sums that a thread's registers can hold a share of.
  static constexpr int64_t kMostSums = 256;

  AttentionTiles(const AttentionForm &form, Job job, bool usesWarpGroups)
      : job(job), usesWarpGroups(usesWarpGroups),
        isSwizzled(usesWarpGroups ||
                   (form.mmaDepth > 0 &&
                    std::max(form.keySize, form.valueSize) > 128)),
        keyDepth(pad(form.keySize)), valueDepth(pad(form.valueSize)),
        slices(ceilDiv(countSums(), kMostSums)) {}

  bool ownsKeys() const { return job >= Job::KeysAndValues; }
  /// Whether it multiplies the output's gradient by the values.
  bool needsSlopes() const { return job != Job::Output && job != Job::Values; }
  int64_t threads() const { return 2 * own * slices; }

  int64_t countSums() const {
    if (job == Job::KeysAndValues)
      return keyDepth + valueDepth;
    return needsSlopes() ? keyDepth : valueDepth;
  }

  /// AttentionTiled*.cu have the structs that this bounds.
  int64_t measureShared() const {
    const auto rowBytes = [&](int64_t depth) {
      return 2 * (depth + (isSwizzled ? 0 : 8));
    };
    const int64_t both = rowBytes(keyDepth) + rowBytes(valueDepth);
    const int64_t ownRow =
        needsSlopes() ? both : rowBytes(std::max(keyDepth, valueDepth));
    // For the biases and statistics.
    constexpr int64_t kBesideTiles = 2048;
    return own * ownRow + stages * step * both + kBesideTiles;
  }

  Job job;
  bool usesWarpGroups;
  /// Rows lie in panels of 64 columns, without spare columns between them.
  bool isSwizzled;
  /// The head sizes, with the zeros that fill their tiles.
  int64_t keyDepth;
  int64_t valueDepth;
  /// Sums that are too wide are cut into slices. Each has warps of its own,
  /// which compute the same scores.
  int64_t slices;
  int64_t own = AttentionForm::kTileRows;
  int64_t step = 0;
  /// With two, the next step's tiles arrive while this step's are read.
  int64_t stages = 1;

private:
  int64_t pad(int64_t size) const {
    const int64_t unit = (isSwizzled ? 64 : 16) * ceilDiv(size, kMostSums);
    return ceilDiv(size, unit) * unit;
  }
};

namespace detail {

/// The longest step whose scores fit the registers that the sums leave.
inline int64_t chooseLongestStep(const AttentionForm &form,
                                 const AttentionTiles &tiles, bool isLean) {
  const bool isWide = tiles.countSums() / tiles.slices > 128;
  int64_t columns = isWide ? 32 : 64;
  if (tiles.usesWarpGroups)
    columns = isLean && !isWide ? 128 : 64;
  // Without asynchronous copies, the next tiles wait in registers too.
  else if (form.mmaDepth < 16 && tiles.keyDepth + tiles.valueDepth > 128)
    columns = 32;
  return std::min<int64_t>(columns / (tiles.needsSlopes() ? 2 : 1), 64);
}

inline std::optional<AttentionTiles>
fitTiles(const AttentionForm &form, AttentionTiles tiles, bool isLean) {
  constexpr int64_t kOnEveryCard = int64_t{48} * 1024;
  const int64_t limit = std::max(form.sharedBytes, kOnEveryCard);
  const int64_t longest = chooseLongestStep(form, tiles, isLean);
  const bool inGroups = tiles.usesWarpGroups;
  for (; tiles.own >= (inGroups ? 64 : 16); tiles.own /= 2) {
    for (tiles.stages = form.mmaDepth == 16 ? 2 : 1; tiles.stages > 0;
         --tiles.stages) {
      for (tiles.step = std::min(longest, tiles.own);
           tiles.step >= (inGroups ? 32 : 16); tiles.step /= 2) {
        const int64_t ofDropout = form.dropout > 0 ? 8 * tiles.threads() : 0;
        if (tiles.measureShared() + ofDropout <= limit)
          return tiles;
      }
    }
  }
  return std::nullopt;
}

} // namespace detail

/// The kernels of a launch in their order; none if the card cannot hold them.
/// A pattern `isLean` unless each pair has a bias of its own.
inline std::vector<AttentionTiles> planTiles(const AttentionForm &form,
                                             bool isLean = true) {
  using enum AttentionTiles::Job;
  const int64_t size = std::max(form.keySize, form.valueSize);
  if (form.dtype == DType::F32 || form.keySize % 8 != 0 ||
      form.valueSize % 8 != 0 || size > 2 * AttentionTiles::kMostSums)
    return {};
  const bool inGroups = form.hasWarpGroups && size > 32;
  std::vector jobs = {Output};
  if (form.isGradient)
    jobs = AttentionTiles(form, KeysAndValues, inGroups).slices == 1
               ? std::vector{Queries, KeysAndValues}
               : std::vector{Queries, Keys, Values};
  std::vector<AttentionTiles> all;
  for (const AttentionTiles::Job job : jobs) {
    auto tiles = detail::fitTiles(form, {form, job, inGroups}, isLean);
    if (!tiles)
      tiles = detail::fitTiles(form, {form, job, false}, isLean);
    if (!tiles)
      return {};
    all.push_back(*tiles);
  }
  return all;
}

/// The flops of the tiled kernels over the least: each of them, and each slice,
/// computes its scores again.
inline double countRepeatedWork(const AttentionForm &form) {
  int64_t columns = 0;
  for (const AttentionTiles &tiles : planTiles(form))
    columns += tiles.countSums() +
               tiles.slices * (tiles.keyDepth +
                               (tiles.needsSlopes() ? tiles.valueDepth : 0));
  return realProduct(columns) /
         realProduct(form.isGradient ? 2.5 : 1, form.keySize + form.valueSize);
}

} // namespace memopt

#endif
