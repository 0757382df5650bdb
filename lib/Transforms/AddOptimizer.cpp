#include "memopt/Transforms/Passes.h"

#include "Moment.h"
#include "Rewriting.h"
#include "format/Program.h"

#include <cmath>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_ADDOPTIMIZER
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

// PyTorch's defaults.
constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;
constexpr double kClipEpsilon = 1e-6;
constexpr int64_t kStepsBeforeLossScaleGrows = 2000;

class UpdateBuilder {
public:
  UpdateBuilder(EntryOp entry, StringRef optimizer, bool clip)
      : entry(entry), symbols(entry->getParentOp()), isAdam(optimizer != "sgd"),
        hasEightBits(optimizer == "adamw8bit"),
        b(OpBuilder::atBlockEnd(entry.getBody()), entry.getLoc()),
        gradients(llvm::to_vector(entry.getOps<GradientOp>())) {
    b.location = NameLoc::get(b.getStringAttr("optimizer"));
    // A gradient that only views a parameter would change with that one's
    // update.
    for (GradientOp gradient : gradients)
      if (const Value value = gradient.getValue();
          sourceOf(value).getDefiningOp<ReadOp>())
        gradient.getValueMutable().assign(b.copy(value, elementOf(value)));
    buildScalars(clip);
  }

  void run() {
    for (GradientOp gradient : gradients) {
      b.location = NameLoc::get(gradient.getVariableAttr().getAttr());
      update(symbols.lookup<VariableOp>(gradient.getVariable()),
             gradient.getValue());
      gradient.erase();
    }
    eraseDeadOps(*entry.getBody());
  }

private:
  VariableOp realControl(StringRef name) {
    return b.control(name, b.getF32Type());
  }

  Value buildNorm() {
    const auto values =
        llvm::map_to_vector(gradients, [](GradientOp gradient) -> Value {
          return gradient.getValue();
        });
    Value sum = b.splat(0, {}, b.getF32Type());
    for (size_t first = 0; first < values.size();
         first += SquaredNormOp::kMaxInputs)
      sum = b.add(
          sum, b.make<SquaredNormOp>(
                   sum.getType(), ArrayRef(values).drop_front(first).take_front(
                                      SquaredNormOp::kMaxInputs)));
    return b.map(Function::Sqrt, {sum});
  }

  /// All that the updates share, computed once.
  void buildScalars(bool clip) {
    Value norm = buildNorm();
    gain = b.splat(1, {}, b.getF32Type());
    auto lossScale = symbols.lookup<VariableOp>(control::kLossScale);
    if (lossScale) {
      gain = b.div(1, b.read(lossScale));
      norm = b.mul(norm, gain);
    }
    if (clip)
      gain = b.div(gain, b.map(Function::Max, {b.add(norm, kClipEpsilon), 1}));

    const Value loss =
        b.map(Function::Abs, {findFirstOutput(entry).getValue()});
    const Value isFinite = b.lt(b.add(norm, loss), HUGE_VAL);
    applies = isFinite;
    for (AssignOp assignment : entry.getOps<AssignOp>())
      if (assignment.getVariable() == StringRef(control::kLabelCount))
        applies =
            b.map(Function::And, {applies, b.ne(assignment.getValue(), 0)});
    if (lossScale)
      adaptLossScale(lossScale, isFinite);

    const VariableOp counter = b.control(control::kUpdates, b.getI64Type());
    const Value count = b.add(b.read(counter), applies);
    b.assign(counter, count);
    b.assign(realControl(control::kGradientNorm), norm);
    b.assign(b.control(control::kSkip, b.getI1Type()), b.invert(applies));

    stepSize = b.read(realControl(control::kLearningRate));
    decay =
        b.sub(1, b.mul(stepSize, b.read(realControl(control::kWeightDecay))));
    if (!isAdam)
      return;
    stepSize = b.div(stepSize, b.sub(1, b.map(Function::Pow, {kBeta1, count})));
    deviationGain = b.map(Function::Rsqrt,
                          {b.sub(1, b.map(Function::Pow, {kBeta2, count}))});
  }

  /// As PyTorch's GradScaler: halve on overflow, double after a quiet stretch.
  void adaptLossScale(VariableOp lossScale, Value isFinite) {
    const VariableOp counter = b.control(control::kFiniteSteps, b.getI64Type());
    const Value steps = b.select(isFinite, b.add(b.read(counter), 1), 0);
    const Value grows = b.eq(steps, kStepsBeforeLossScaleGrows);
    const Value factor = b.select(isFinite, b.select(grows, 2.0, 1.0), 0.5);
    b.assign(lossScale, b.mul(b.read(lossScale), factor));
    b.assign(counter, b.select(grows, 0, steps));
  }

  Value updateAverage(VariableOp parameter, Moment::Order order, Value term,
                      double beta) {
    Moment moment(b, parameter, order, hasEightBits);
    const Value kept = b.mul(moment.read(), beta);
    const Value after = b.add(kept, b.mul(term, 1 - beta));
    moment.assignIf(applies, after);
    return after;
  }

  void update(VariableOp parameter, Value gradient) {
    Value direction = b.mul(gradient, gain);
    if (isAdam) {
      const Value mean =
          updateAverage(parameter, Moment::Order::Mean, direction, kBeta1);
      const Value square = updateAverage(parameter, Moment::Order::Square,
                                         b.mul(direction, direction), kBeta2);
      const Value deviation =
          b.mul(b.map(Function::Sqrt, {square}), deviationGain);
      direction = b.div(mean, b.add(deviation, kEpsilon));
    }
    const Value before = b.read(parameter);
    // Biases and the scales of norms do not decay, as in the Hugging Face
    // Trainer.
    const Value decayed = rankOf(before) > 1 ? b.mul(before, decay) : before;
    const Value after = b.sub(decayed, b.mul(direction, stepSize));
    b.assign(parameter, b.select(applies, after, before));
  }

  EntryOp entry;
  SymbolTable symbols;
  bool isAdam;
  bool hasEightBits;
  graph::Builder b;
  SmallVector<GradientOp> gradients;
  /// Undoes the loss scale, and clips.
  Value gain;
  Value applies;
  Value stepSize;
  Value decay;
  Value deviationGain;
};

struct AddOptimizer : impl::AddOptimizerBase<AddOptimizer> {
  using Base::Base;

  void runOnOperation() override {
    if (optimizer != "adamw" && optimizer != "adamw8bit" &&
        optimizer != "sgd") {
      emitError(UnknownLoc::get(&getContext()))
          << "the optimizer '" << optimizer.getValue()
          << "' is none of adamw, adamw8bit and sgd";
      return signalPassFailure();
    }
    const EntryOp entry = getTrainingEntry(getOperation());
    if (!entry)
      return signalPassFailure();
    UpdateBuilder(entry, optimizer, clip).run();
  }
};

} // namespace
} // namespace memopt
