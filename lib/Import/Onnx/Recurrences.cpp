// RNN, GRU and LSTM. The forms that PyTorch has become one op per layer. The
// others that ONNX allows are unrolled into products and elementwise ops.

#include "Node.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace memopt::import {
namespace {

using graph::Cell;

/// The inputs of all three ops.
enum Input : uint8_t { X, W, R, B, Lengths, Hidden, FirstCell, Peepholes };

/// Tensors over steps are [step, batch, direction * unit], and states are
/// [direction, batch, unit].
class Recurrence {
public:
  Recurrence(const Node &n, Cell family)
      : n(n), b(n.b), kind(family), isBatchFirst(n.integer("layout", 0) != 0),
        direction(n.text("direction", "forward")),
        directions(direction == "bidirectional" ? 2 : 1),
        gates(family == Cell::Lstm  ? 4
              : family == Cell::Gru ? 3
                                    : 1) {
    if (directions == 1 && direction != "forward" && direction != "reverse")
      fail("the direction '", direction, "' is not supported");
    if (rankOf(n.floatInput(X)) != 3 || rankOf(n.floatInput(R)) != 3)
      fail("its input and its weights must have three axes");
    readActivations();
    input = fromLayout(n.input(X));
    steps = shapeOf(input)[0];
    batch = shapeOf(input)[1];
    units = shapeOf(n.input(R))[2];
    if (n.integer("hidden_size", units) != units)
      fail("its hidden_size is not that of its weights");
    matrices = {inputOf(W, {directions, gates * units, shapeOf(input)[2]}),
                inputOf(R, {directions, gates * units, units})};
    biases = inputOf(B, {directions, 2 * gates * units});
    hidden = stateOf(Hidden);
    cell = kind == Cell::Lstm ? stateOf(FirstCell) : nullptr;
  }

  Value lower() {
    if (const std::string reason = findUnusualPart(); reason.empty())
      buildOp();
    else
      unroll(reason);
    n.setOutput(1, fromLayout(hidden));
    if (cell)
      n.setOutput(2, fromLayout(cell));
    return b.transpose(b.reshape(output, {steps, batch, directions, units}),
                       isBatchFirst ? Shape{1, 0, 2, 3} : Shape{0, 2, 1, 3});
  }

private:
  void readActivations() {
    const onnx::AttributeProto *given = n.attribute("activations");
    const std::string names = given ? llvm::join(given->strings(), ",") : "";
    const auto areAll = [&](const std::string &one) {
      return StringRef(names).equals_insensitive(
          directions == 2 ? one + "," + one : one);
    };
    if (kind == Cell::Tanh && areAll("Relu"))
      kind = Cell::Relu;
    else if (given && !areAll(kind == Cell::Lstm  ? "Sigmoid,Tanh,Tanh"
                              : kind == Cell::Gru ? "Sigmoid,Tanh"
                                                  : "Tanh"))
      fail("the activations ", names, " are not supported");
    if (n.attribute("clip") || n.integer("input_forget", 0) != 0)
      fail("the attributes clip and input_forget are not supported");
  }

  Value fromLayout(Value value) const {
    return isBatchFirst ? b.swapAxes(value, 0, 1) : value;
  }

  /// Zeros if it is absent.
  Value inputOf(Input index, const Shape &shape) const {
    if (!n.hasInput(index) && index > R)
      return b.splat(0, shape, b.getF32Type());
    if (Shape(shapeOf(n.floatInput(index))) != shape)
      fail("its input '", n.proto.input(index), "' has shape ",
           describeShape(shapeOf(n.input(index))), ", and must have ",
           describeShape(shape));
    return n.input(index);
  }

  Value stateOf(Input index) const {
    return fromLayout(inputOf(index, isBatchFirst
                                         ? Shape{batch, directions, units}
                                         : Shape{directions, batch, units}));
  }

  bool hasShortRows() const {
    if (!n.hasInput(Lengths))
      return false;
    const Numbers *lengths = n.scope.evaluator.evaluate(n.indexInput(Lengths));
    return !lengths || llvm::count(*lengths, steps) != batch;
  }

  std::string findUnusualPart() const {
    if (hasShortRows())
      return "sequence_lens";
    if (n.hasInput(Peepholes))
      return "peepholes";
    if (kind == Cell::Gru && n.integer("linear_before_reset", 0) == 0)
      return "linear_before_reset=0";
    return "";
  }

  Value take(Value value, int64_t index) const {
    return b.reshape(b.slice(value, 0, index, 1), shapeOf(value).drop_front());
  }

  Value stack(ValueRange values) const {
    Shape shape(shapeOf(values[0]));
    shape.insert(shape.begin(), std::ssize(values));
    return b.reshape(b.concat(values, 0), shape);
  }

  Value reverseSteps(Value value) const {
    return direction == "reverse"
               ? b.gather(value, b.sub(steps - 1, b.iota(steps)), 0)
               : value;
  }

  /// ONNX has the gates i, o, f, c and z, r, h; PyTorch i, f, c, o and r, z, h.
  Value packWeights() const {
    const Shape order = kind == Cell::Lstm  ? Shape{0, 2, 3, 1}
                        : kind == Cell::Gru ? Shape{1, 0, 2}
                                            : Shape{0};
    SmallVector<Value> pieces;
    const auto addGates = [&](Value all) {
      const int64_t size = countOf(all) / gates;
      for (const int64_t gate : order)
        pieces.push_back(
            b.slice(b.reshape(all, gates * size), 0, gate * size, size));
    };
    for (int64_t side = 0; side < directions; ++side)
      for (const Value matrix : matrices)
        addGates(take(matrix, side));
    for (int64_t row = 0; row < 2 * directions; ++row)
      addGates(take(b.reshape(biases, {2 * directions, gates * units}), row));
    return b.concat(pieces, 0);
  }

  void buildOp() {
    const Value weights = packWeights();
    auto op = graph::RecurrenceOp::make(b, kind, reverseSteps(input), weights,
                                        hidden, cell);
    SmallVector<Value> last;
    for (int64_t side = 0; side < directions; ++side)
      last.push_back(b.slice(take(op.getOutput(), side == 0 ? steps - 1 : 0), 1,
                             side * units, units));
    hidden = stack(last);
    cell = op.getLastCell();
    output = reverseSteps(op.getOutput());
  }

  struct State {
    Value hidden;
    Value cell;
  };

  /// Each gate's term from the input (0) or from the state (1).
  SmallVector<Value> project(Value rows, int64_t side, int64_t term) const {
    const Value all = b.matmul(
        rows, b.swapAxes(take(matrices[term], side), 0, 1),
        b.slice(take(biases, side), 0, term * gates * units, gates * units));
    return llvm::map_to_vector(llvm::seq(gates), [&](int64_t gate) {
      return b.slice(all, 1, gate * units, units);
    });
  }

  State advance(Value rows, const State &state, int64_t side) const {
    const SmallVector<Value> x = project(rows, side, 0);
    const SmallVector<Value> h = project(state.hidden, side, 1);
    const auto apply = [&](Function function, int gate, Value seen = {}) {
      Value sum = b.add(x[gate], h[gate]);
      if (seen) {
        const Value all =
            take(inputOf(Peepholes, {directions, 3 * units}), side);
        sum = b.add(sum, b.mul(seen, b.slice(all, 0, gate * units, units)));
      }
      return b.map(function, {sum});
    };
    if (kind == Cell::Lstm) {
      const Value kept =
          b.mul(state.cell, apply(Function::Sigmoid, 2, state.cell));
      const Value entering = apply(Function::Sigmoid, 0, state.cell);
      const Value next = b.add(kept, b.mul(entering, apply(Function::Tanh, 3)));
      const Value leaving = apply(Function::Sigmoid, 1, next);
      return {b.mul(leaving, b.map(Function::Tanh, {next})), next};
    }
    if (kind != Cell::Gru)
      return {apply(kind == Cell::Relu ? Function::Relu : Function::Tanh, 0)};
    const Value update = apply(Function::Sigmoid, 0);
    const Value reset = apply(Function::Sigmoid, 1);
    const Value recalled =
        n.integer("linear_before_reset", 0) != 0
            ? b.mul(reset, h[2])
            : project(b.mul(reset, state.hidden), side, 1)[2];
    const Value fresh = b.map(Function::Tanh, {b.add(x[2], recalled)});
    return {b.add(fresh, b.mul(update, b.sub(state.hidden, fresh)))};
  }

  void unroll(const std::string &reason) {
    // Planning takes time with the number of ops.
    constexpr int64_t kMostSteps = 128;
    if (steps > kMostSteps)
      fail("with ", reason, " it is supported up to ", kMostSteps,
           " steps, and it has ", steps);
    const Value lengths =
        hasShortRows()
            ? b.reshape(n.broadcast(n.input(Lengths), batch), {batch, 1})
            : b.splat(steps, {batch, 1}, b.getI64Type());
    SmallVector<Value> outputs;
    SmallVector<Value> hiddens;
    SmallVector<Value> cells;
    for (int64_t side = 0; side < directions; ++side) {
      State state{take(hidden, side), cell ? take(cell, side) : nullptr};
      SmallVector<Value> rows(steps);
      for (int64_t turn = 0; turn < steps; ++turn) {
        const int64_t step =
            side == 1 || direction == "reverse" ? steps - 1 - turn : turn;
        const State next = advance(take(input, step), state, side);
        const Value isReal = b.lt(step, lengths);
        rows[step] = b.select(isReal, next.hidden, 0);
        state = {b.select(isReal, next.hidden, state.hidden),
                 cell ? b.select(isReal, next.cell, state.cell) : nullptr};
      }
      outputs.push_back(stack(rows));
      hiddens.push_back(state.hidden);
      cells.push_back(state.cell);
    }
    output = b.concat(outputs, 2);
    hidden = stack(hiddens);
    cell = cell ? stack(cells) : nullptr;
  }

  const Node &n;
  graph::Builder &b;
  Cell kind;
  bool isBatchFirst;
  std::string direction;
  int64_t directions;
  int64_t gates;
  int64_t steps = 0;
  int64_t batch = 0;
  int64_t units = 0;
  Value input;
  std::array<Value, 2> matrices;
  Value biases;
  /// The first states, and once the steps are built the last.
  Value hidden;
  Value cell;
  Value output;
};

} // namespace

void addRecurrenceLowerings(Lowerings &to) {
  to["RNN"] = [](const Node &n) { return Recurrence(n, Cell::Tanh).lower(); };
  to["GRU"] = [](const Node &n) { return Recurrence(n, Cell::Gru).lower(); };
  to["LSTM"] = [](const Node &n) { return Recurrence(n, Cell::Lstm).lower(); };
}

} // namespace memopt::import
