#include "memopt/Transforms/Passes.h"

#include "Moment.h"
#include "Shares.h"
#include "Transforms/Rewriting.h"
#include "format/Accumulation.h"
#include "kernels/reduction/Contract.h"
#include "memopt/Support/Module.h"
#include "memopt/Support/UpdateMarks.h"

#include <cmath>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_ADDOPTIMIZER
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

constexpr double kClipEpsilon = 1e-6;
/// A norm's gradients must be on the device together.
constexpr int64_t kMostNormElements = int64_t{1} << 26;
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
    for (AssignOp start :
         llvm::make_early_inc_range(entry.getOps<AssignOp>())) {
      auto variable = symbols.lookup<VariableOp>(start.getVariable());
      if (variable.getRole() == VariableRole::Trained) {
        projected[variable] = start.getValue();
        start.erase();
      }
    }
    lossScale = symbols.lookup<VariableOp>(control::kLossScale);
    updatesEarly = !clip && !lossScale;
    for (const GradientOp gradient : gradients)
      accumulateIfMarked(gradient);
    buildScalars(clip);
  }

  void run() {
    if (updatesEarly) {
      updateInGroups();
    } else {
      // The largest goes last, when the other gradients are gone.
      llvm::stable_sort(gradients, [](GradientOp lhs, GradientOp rhs) {
        return countOf(lhs.getValue()) < countOf(rhs.getValue());
      });
      updateAll(gradients);
    }
    for (GradientOp gradient : gradients)
      gradient.erase();
    eraseDeadOps(*entry.getBody());
  }

private:
  VariableOp realControl(StringRef name) {
    return b.control(name, b.getF32Type());
  }

  Value readSetting(StringRef name, double initial) {
    VariableOp setting = realControl(name);
    setting.setInitialAttr(b.getF64FloatAttr(initial));
    return b.read(setting);
  }

  void accumulateIfMarked(GradientOp gradient) {
    auto parameter = symbols.lookup<VariableOp>(gradient.getVariable());
    if (getText(parameter, attributes::kAccumulated).empty())
      return;
    if (!isDue) {
      addsToSums = b.read(b.control(accumulation::kAddsToSums, b.getI1Type()));
      isDue = b.invert(
          b.read(b.control(accumulation::kDefersUpdate, b.getI1Type())));
    }
    const VariableOp sum = b.addVariable(
        (StringRef(accumulation::kSumPrefix) + parameter.getSymName()).str(),
        VariableRole::Optimizer, parameter.getWholeType());
    if (gradient.getShare())
      shard(sum, countOf(gradient.getValue()));
    const Value total =
        b.add(b.select(addsToSums, b.read(sum), 0), gradient.getValue());
    b.assign(sum, total);
    gradient.getValueMutable().assign(total);
  }

  void updateAll(ArrayRef<GradientOp> group) {
    const Location shared = b.location;
    for (GradientOp gradient : group) {
      b.location = NameLoc::get(gradient.getVariableAttr().getAttr());
      update(symbols.lookup<VariableOp>(gradient.getVariable()),
             gradient.getValue(), gradient.getShare());
    }
    b.location = shared;
  }

  /// Each weight has a norm of its own, which small ones such as biases share.
  void updateInGroups() {
    constexpr int64_t kMostGroups = 256;
    sortByProducer(gradients);
    int64_t total = 0;
    for (GradientOp gradient : gradients)
      total += countOf(gradient.getValue());
    const Value stepApplies = applies;
    SmallVector<Value> squares;
    for (ArrayRef<GradientOp> left = gradients; !left.empty();) {
      size_t size = 0;
      for (int64_t count = 0;
           size < left.size() && count <= total / kMostGroups; ++size)
        count += countOf(GradientOp(left[size]).getValue());
      squares.push_back(buildSquaredNorm(left.take_front(size)));
      applies =
          b.map(Function::And, {stepApplies, b.lt(squares.back(), HUGE_VAL)});
      updateAll(left.take_front(size));
      left = left.drop_front(size);
    }
    Value sum = squares.front();
    for (const Value square : llvm::drop_begin(squares))
      sum = b.add(sum, square);
    applies = b.map(Function::And, {stepApplies, b.lt(sum, HUGE_VAL)});
    recordOutcome(b.map(Function::Sqrt, {sum}));
  }

  void recordOutcome(Value norm) {
    b.assign(realControl(control::kGradientNorm), norm);
    b.assign(b.control(control::kSkip, b.getI1Type()), b.invert(applies));
  }

  Value buildSquaredNorm(ArrayRef<GradientOp> group) {
    SmallVector<Value> wholes;
    SmallVector<Value> shares;
    // Each norm can then run before its gradients leave for the host.
    SmallVector<GradientOp> ordered(group);
    sortByProducer(ordered);
    for (GradientOp gradient : ordered)
      (gradient.getShare() ? shares : wholes).push_back(gradient.getValue());
    const Value sum = sumSquares(wholes);
    return shares.empty() ? sum
                          : b.add(sum, b.sumOverRanks(sumSquares(shares)));
  }

  Value sumSquares(ArrayRef<Value> values) {
    Value sum = b.splat(0, {}, b.getF32Type());
    for (ArrayRef<Value> left = values; !left.empty();) {
      size_t size = 0;
      for (int64_t count = 0; size < std::min(left.size(), kMostNormInputs);
           ++size) {
        count += countOf(left[size]);
        if (size > 0 && count > kMostNormElements)
          break;
      }
      sum = b.add(sum,
                  b.make<SquaredNormOp>(sum.getType(), left.take_front(size)));
      left = left.drop_front(size);
    }
    return sum;
  }

  /// All that the updates share, computed once.
  void buildScalars(bool clip) {
    Value norm = updatesEarly
                     ? b.splat(0, {}, b.getF32Type())
                     : b.map(Function::Sqrt, {buildSquaredNorm(gradients)});
    gain = b.splat(1, {}, b.getF32Type());
    if (lossScale) {
      gain = b.div(1, b.read(lossScale));
      norm = b.mul(norm, gain);
    }
    if (clip) {
      const Value most =
          readSetting(control::kClipNorm, control::kUsualClipNorm);
      gain = b.div(gain, b.map(Function::Max,
                               {b.div(b.add(norm, kClipEpsilon), most), 1}));
    }

    const Value loss =
        b.map(Function::Abs, {findFirstOutput(entry).getValue()});
    const Value isFinite = b.lt(b.add(norm, loss), HUGE_VAL);
    applies = isFinite;
    for (AssignOp assignment : entry.getOps<AssignOp>())
      if (!isDue && assignment.getVariable() == StringRef(control::kLabelCount))
        applies =
            b.map(Function::And, {applies, b.ne(assignment.getValue(), 0)});
    if (isDue)
      applies = b.map(Function::And, {applies, isDue});
    if (lossScale)
      adaptLossScale(isFinite);

    const VariableOp counter = b.control(control::kUpdates, b.getI64Type());
    const Value count = b.add(b.read(counter), applies);
    b.assign(counter, count);
    if (!updatesEarly)
      recordOutcome(norm);

    if (isAdam) {
      meanRate = readSetting(control::kOneMinusBeta1, 1 - control::kUsualBeta1);
      squareRate =
          readSetting(control::kOneMinusBeta2, 1 - control::kUsualBeta2);
      epsilon = readSetting(control::kEpsilon, control::kUsualEpsilon);
      deviationGain = b.map(Function::Rsqrt, {correctBias(squareRate, count)});
    }
    for (GradientOp gradient : gradients)
      buildRates(groupOf(symbols.lookup<VariableOp>(gradient.getVariable())),
                 count);
  }

  Value correctBias(Value rate, Value count) {
    return b.sub(1, b.map(Function::Pow, {b.sub(1, rate), count}));
  }

  static StringRef groupOf(VariableOp parameter) {
    return getText(parameter, attributes::kGroup);
  }

  void buildRates(StringRef group, Value count) {
    if (rates.contains(group))
      return;
    const auto read = [&](StringRef name) {
      return b.read(
          realControl((name + (group.empty() ? "" : ".") + group).str()));
    };
    const Value rate = read(control::kLearningRate);
    const Value decay = b.sub(1, b.mul(rate, read(control::kWeightDecay)));
    rates[group] = {isAdam ? b.div(rate, correctBias(meanRate, count)) : rate,
                    decay};
  }

  /// As PyTorch's GradScaler: halve on overflow, double after a quiet stretch.
  void adaptLossScale(Value isFinite) {
    const VariableOp counter = b.control(control::kFiniteSteps, b.getI64Type());
    const Value steps = b.select(isFinite, b.add(b.read(counter), 1), 0);
    const Value grows = b.eq(steps, kStepsBeforeLossScaleGrows);
    const Value factor = b.select(isFinite, b.select(grows, 2.0, 1.0), 0.5);
    const auto assignIfDue = [&](VariableOp variable, Value next) {
      b.assign(variable,
               isDue ? b.select(isDue, next, b.read(variable)) : next);
    };
    assignIfDue(lossScale, b.mul(b.read(lossScale), factor));
    assignIfDue(counter, b.select(grows, 0, steps));
  }

  Value updateAverage(VariableOp parameter, Moment::Order order, Value term,
                      Value rate, int64_t share) {
    Moment moment(b, parameter, order, hasEightBits, share);
    const Value before = moment.read();
    const Value after = b.add(before, b.mul(b.sub(term, before), rate));
    moment.assignIf(applies, after);
    return after;
  }

  void update(VariableOp parameter, Value gradient, bool isShare) {
    const int64_t share = isShare ? countOf(gradient) : 0;
    Value direction = b.mul(gradient, gain);
    if (isAdam) {
      const Value mean = updateAverage(parameter, Moment::Order::Mean,
                                       direction, meanRate, share);
      const Value square =
          updateAverage(parameter, Moment::Order::Square,
                        b.mul(direction, direction), squareRate, share);
      const Value deviation =
          b.mul(b.map(Function::Sqrt, {square}), deviationGain);
      direction = b.div(mean, b.add(deviation, epsilon));
    }
    // Of a parameter that every rank stores whole, each updates a share.
    const bool rejoins = isShare && !parameter.getWhole();
    const ArrayRef<int64_t> shape = parameter.getWholeType().getShape();
    const Value changed = projected.lookup(parameter);
    Value before = changed ? changed : b.read(parameter);
    if (changed ? isShare : rejoins)
      before = b.share(padToShares(b, before, share), 0);
    const auto [stepSize, decay] = rates.lookup(groupOf(parameter));
    // Outside a group, biases and the scales of norms do not decay, as in the
    // Hugging Face Trainer.
    const bool decays = shape.size() > 1 || !groupOf(parameter).empty();
    const Value decayed = decays ? b.mul(before, decay) : before;
    const Value stepped = b.sub(decayed, b.mul(direction, stepSize));
    const Value after = b.select(applies, stepped, before);
    b.assign(parameter, rejoins ? joinShares(b, after, shape) : after);
    if (auto copy =
            symbols.lookup<VariableOp>(nameRoundedCopy(parameter.getSymName())))
      b.assign(copy, b.cast(after, copy.getType().getElementType()));
  }

  EntryOp entry;
  SymbolTable symbols;
  bool isAdam;
  bool hasEightBits;
  graph::Builder b;
  SmallVector<GradientOp> gradients;
  /// By parameter, the value that the forward pass has given it.
  DenseMap<Operation *, Value> projected;
  VariableOp lossScale;
  bool updatesEarly = false;
  /// Undoes the loss scale, and clips.
  Value gain;
  Value applies;
  /// Both are null unless gradients are added up over several runs.
  Value addsToSums;
  Value isDue;
  struct Rates {
    Value stepSize;
    Value decay;
  };
  DenseMap<StringRef, Rates> rates;
  Value meanRate;
  Value squareRate;
  Value epsilon;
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
