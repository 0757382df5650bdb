#ifndef MEMOPT_KERNELS_ATTENTION_CONTRACT_H
#define MEMOPT_KERNELS_ATTENTION_CONTRACT_H

#include "kernels/Contract.h"

namespace memopt {

/// Attention or its gradient. Tensors are [batch, position, head, feature].
///
/// With spans, those tensors are [micro-batch, slot, head, feature], and hold
/// rows end to end. The bias, the random keys and the sizes here are still
/// those of the padded batch. Slots past the last row see no key.
struct AttentionForm {
  explicit AttentionForm(const Launch &launch);

  /// Positions among the inputs. The last three belong to the gradient.
  enum Input : uint8_t { Query, Key, Value, Output, LogSumExp, OutputGradient };

  /// In a list of key blocks. Other negative entries name none.
  static constexpr int32_t kEveryBlock = -2;

  /// Dropout's index is query * drawsPerQuery() + key. Each query starts anew
  /// on the eight draws that are made together.
  int64_t drawsPerQuery() const { return ceilDiv(keys, 8) * 8; }

  /// The most queries or keys that a block of the tiled kernels owns.
  static constexpr int64_t kTileRows = 64;

  /// The keys that a query sees, on average.
  double countKeysSeen() const;
  /// About how many keys the tiles hold that a query's tile visits. A pattern
  /// starts and ends inside tiles.
  double countKeysVisited() const;

  bool isPacked() const { return spans >= 0; }

  bool isGradient = false;
  /// Positions of the optional inputs, or -1.
  int bias = -1;
  int randomKeys = -1;
  int blocks = -1;
  int sinks = -1;
  int spans = -1;

  /// The first two axes of the query.
  int64_t groups = 0;
  int64_t slots = 0;
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t heads = 0;
  int64_t keyHeads = 0;
  int64_t keySize = 0;
  int64_t valueSize = 0;
  bool causal = false;
  /// 0 where the pattern has no such part.
  int64_t window = 0;
  /// How far past its query a window reaches.
  int64_t ahead = 0;
  int64_t blockSize = 0;
  int64_t listLength = 0;
  /// Of the row that a token is usually in, for counting work.
  int64_t usualLength = 0;
  float scale = 1;
  /// 0 for none.
  float softcap = 0;
  double dropout = 0;
  DType dtype = DType::F32;
  /// The kernel is cuDNN's; or our tiled one, with tensor-core products of this
  /// depth, 0 for none; or else our plain one.
  bool usesCudnn = false;
  bool isTiled = false;
  int64_t mmaDepth = 0;
  /// What the card has for tiles: sm_90's products, and bytes for each block.
  bool hasWarpGroups = false;
  int64_t sharedBytes = 0;
};

} // namespace memopt

#endif
