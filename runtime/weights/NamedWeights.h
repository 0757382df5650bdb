#ifndef MEMOPT_WEIGHTS_NAMEDWEIGHTS_H
#define MEMOPT_WEIGHTS_NAMEDWEIGHTS_H

#include "weights/Shipped.h"

namespace memopt {

/// The tensors of a checkpoint, found by names that may differ in a prefix.
class NamedWeights {
public:
  /// Fails if a tied weight has different values under two of its names.
  NamedWeights(const std::filesystem::path &path, const Program &program);

  /// Null if the checkpoint has the variable under none of its names.
  const StoredTensor *find(const Variable &variable) const;
  /// Fails unless the tensor suits the variable.
  Values read(const StoredTensor &tensor, const Variable &variable) const;
  /// What messages call the checkpoint.
  const std::string &name() const { return label; }
  /// By plain name.
  const std::map<std::string, const StoredTensor *> &all() const {
    return tensors;
  }

private:
  struct Match {
    const StoredTensor *tensor = nullptr;
    /// What one of the two names has in front of the other.
    std::string prefix;
  };

  /// A weight that is stored as runs of its rows.
  struct Join {
    std::vector<const StoredTensor *> pieces;
    /// Whether its last two axes are then swapped.
    bool isTransposed = false;
  };

  /// Values, and the shape that they have.
  struct Shaped {
    /// Swaps the last two axes.
    void transpose();

    Values values;
    std::vector<int64_t> shape;
  };

  void openMap(const std::filesystem::path &path);
  void openFiles(const std::filesystem::path &path);
  void add(const StoredTensor &tensor);
  void addJoin(const std::string &name, Join join);
  void joinExperts();
  Shaped readOne(const StoredTensor &tensor, bool isTransposed,
                 DType needed) const;
  Shaped readJoin(const Join &join, const Variable &variable,
                  DType needed) const;
  const StoredTensor *find(const std::string &name) const;
  void checkTie(const Variable &variable) const;
  Match findLongest(const std::string &variable) const;

  std::string label;
  std::list<SafetensorsFile> files;
  std::list<StoredTensor> renamed;
  std::map<std::string, const StoredTensor *> tensors;
  /// Every tensor by its own name. Pieces and scales are found here.
  std::map<std::string, const StoredTensor *> parts;
  /// By the tensor that stands for each in `tensors`, and has no data.
  std::map<const StoredTensor *, Join> joins;
  QuantizationMethod method;
  /// How many parameters match under each prefix.
  std::map<std::string, int64_t> votes;
  int64_t mostVotes = 0;
};

} // namespace memopt

#endif
