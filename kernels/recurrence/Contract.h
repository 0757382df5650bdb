#ifndef MEMOPT_KERNELS_RECURRENCE_CONTRACT_H
#define MEMOPT_KERNELS_RECURRENCE_CONTRACT_H

#include "kernels/Contract.h"

#include <algorithm>

namespace memopt {

constexpr int64_t kMostCudnnSteps = 65535;
constexpr int64_t kMostRecurrenceSize = (1 << 24) - 1;

/// The sizes of one recurrent layer, and where its weights lie in their vector.
struct RecurrenceSizes {
  enum class Cell : uint8_t { Relu, Tanh, Lstm, Gru };

  /// The counts below may overflow where this fails.
  void requireInRange(std::string_view subject = "") const {
    require(directions <= 2 && std::max({steps, batch, features, units}) <=
                                   kMostRecurrenceSize,
            subject,
            "has over two directions, or more steps, rows, features or units "
            "than the limit of ",
            kMostRecurrenceSize);
  }

  int64_t gates() const {
    return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1;
  }
  /// What the gradient needs of one unit at one step, in elements: as much as
  /// cuDNN keeps.
  int64_t slots() const {
    return cell == Cell::Lstm ? 5 : cell == Cell::Gru ? 6 : 1;
  }
  int64_t reservePerRow() const { return steps * directions * slots() * units; }

  int64_t inputMatrix(int64_t direction) const {
    return direction * gates() * units * (features + units);
  }
  int64_t recurrentMatrix(int64_t direction) const {
    return inputMatrix(direction) + gates() * units * features;
  }
  int64_t inputBias(int64_t direction) const {
    return inputMatrix(directions) + direction * 2 * gates() * units;
  }
  int64_t recurrentBias(int64_t direction) const {
    return inputBias(direction) + gates() * units;
  }
  int64_t weightCount() const { return inputBias(directions); }

  Cell cell = Cell::Lstm;
  int64_t steps = 0;
  int64_t batch = 0;
  int64_t features = 0;
  int64_t directions = 0;
  int64_t units = 0;
};

/// A recurrence or its gradient. All views are dense.
struct RecurrenceForm : RecurrenceSizes {
  explicit RecurrenceForm(const Launch &launch);

  /// Positions among the inputs of both, and of their gradients among outputs.
  enum Operand : uint8_t { Input, Weights, Hidden, FirstCell };
  /// Positions among the outputs of a recurrence.
  enum Result : uint8_t { Output, Reserve, LastCell };
  /// Positions among the other inputs of a gradient.
  enum Saved : uint8_t {
    SavedOutput = 3,
    SavedReserve,
    OutputGradient,
    SavedFirstCell,
    LastCellGradient,
  };

  bool isGradient = false;
  /// Whether a gradient may leave that of the weights unwritten.
  bool isFrozen = false;
  /// The elements of one row of the reserve; 1 if no gradient will follow.
  int64_t reserveWidth = 0;
  DType dtype = DType::F32;
};

} // namespace memopt

#endif
