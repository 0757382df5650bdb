#include "memopt/Transforms/Passes.h"

#include "Transforms/Rewriting.h"
#include "format/Program.h"
#include "memopt/Analysis/Activity.h"

#include <cmath>
#include <list>

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_RAISEATTENTION
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

bool hidesKeys(Value value) {
  const std::optional<Number> number = splatOf(value);
  return number && *number <= kHiddenBias;
}

/// Takes a constant factor off `value`, and multiplies `scale` by it.
bool takeFactor(graph::Builder &b, Value &value, double &scale) {
  auto map = sourceOf(value).getDefiningOp<MapOp>();
  const bool divides = map && map.getFunction() == Function::Div;
  if (!map || (!divides && map.getFunction() != Function::Mul))
    return false;
  for (const int index : {1, 0}) {
    const std::optional<Number> factor = splatOf(map.getInputs()[index]);
    if (!factor || !(*factor > 0) || (divides && index == 0))
      continue;
    scale *= static_cast<double>(divides ? 1 / *factor : *factor);
    value = b.replayViews(value, map.getInputs()[1 - index]);
    return true;
  }
  return false;
}

/// The terms of a mask over scores whose last two axes are queries and keys.
class Mask {
public:
  explicit Mask(graph::Builder &b) : b(b) {}

  /// Keys are visible where `test` equals `expected`.
  void addCondition(Value test, bool expected) {
    const SmallVector<Value> all =
        matchMapUnderViews(b, test, expected ? Function::And : Function::Or);
    const SmallVector<Value> compared =
        matchMapUnderViews(b, test, Function::Eq);
    const SmallVector<Value> copied =
        matchMapUnderViews(b, test, Function::Copy);
    if (!all.empty() && elementOf(test).isInteger(1)) {
      for (const Value term : all)
        addCondition(term, expected);
    } else if (!compared.empty() && splatOf(compared[1]) == 0) {
      addCondition(compared[0], !expected);
    } else if (!copied.empty() && elementOf(copied[0]).isInteger(1)) {
      addCondition(copied[0], expected);
    } else if (isCausal(test, expected)) {
      causal = true;
    } else {
      biases.push_back(expected ? b.select(test, 0.0, -HUGE_VAL)
                                : b.select(test, -HUGE_VAL, 0.0));
    }
  }

  /// If `value` is a selection that hides keys, gives what it is elsewhere.
  Value takeSelection(Value value) {
    const SmallVector<Value> choice =
        matchMapUnderViews(b, value, Function::Select);
    if (choice.empty() || hidesKeys(choice[1]) == hidesKeys(choice[2]))
      return nullptr;
    const bool expected = hidesKeys(choice[2]);
    addCondition(choice[0], expected);
    return choice[expected ? 1 : 2];
  }

  void addBias(Value bias) {
    const SmallVector<Value> terms = matchMapUnderViews(b, bias, Function::Add);
    if (const Value elsewhere = takeSelection(bias)) {
      addBias(elsewhere);
    } else if (!terms.empty() && isQuadratic(bias)) {
      for (const Value term : terms)
        addBias(term);
    } else if (holdsTriangle(bias, [](Number x, bool visible) {
                 return visible ? x == 0 : x <= kHiddenBias;
               })) {
      causal = true;
    } else if (splatOf(bias) != 0) {
      // cuDNN hides a key only at minus infinity.
      biases.push_back(
          b.select(b.le(bias, double{kHiddenBias}), -HUGE_VAL, bias));
    }
  }

  /// The simplifier later computes this on only the axes where it varies.
  Value buildBias() const {
    Value sum;
    for (const Value bias : biases)
      sum = sum ? b.add(sum, bias) : bias;
    return sum && splatOf(sum) == 0 ? nullptr : sum;
  }

  bool causal = false;

private:
  static bool isQuadratic(Value value) {
    const Layout layout = layoutOf(value);
    return layout.variesAlong(rankOf(value) - 2) &&
           layout.variesAlong(rankOf(value) - 1);
  }

  /// The elements of a constant that varies along exactly the given axes.
  const Numbers *evaluateAlong(Value value, ArrayRef<int64_t> axes) {
    const Layout layout = layoutOf(value);
    Shape others;
    for (int64_t axis = 0; axis < rankOf(value); ++axis) {
      if (layout.variesAlong(axis) != llvm::is_contained(axes, axis))
        return nullptr;
      if (!layout.variesAlong(axis))
        others.push_back(axis);
    }
    // Straight from the root, since the views in between may be huge.
    const Numbers *root = evaluator.evaluate(layout.root);
    if (!root)
      return nullptr;
    Layout line = layout;
    for (const int64_t axis : others)
      line.axes[axis].clear();
    return &lines.emplace_back(readThrough(line, *root));
  }

  bool holdsTriangle(Value value, function_ref<bool(Number, bool)> isRight) {
    const int64_t last = rankOf(value) - 1;
    const int64_t keys = shapeOf(value)[last];
    const Numbers *matrix = evaluateAlong(value, {last - 1, last});
    for (int64_t index = 0; matrix && index < std::ssize(*matrix); ++index)
      if (!isRight((*matrix)[index], index % keys <= index / keys))
        return false;
    return matrix != nullptr;
  }

  /// Whether key <= query is what a comparison of positions says, or else what
  /// a constant holds. The first takes time linear in length.
  bool isCausal(Value test, bool expected) {
    const int64_t last = rankOf(test) - 1;
    for (const Function function : {Function::Le, Function::Lt}) {
      const SmallVector<Value> sides = matchMapUnderViews(b, test, function);
      if (sides.empty())
        continue;
      const Numbers *keys = evaluateAlong(sides[expected ? 0 : 1], last);
      const Numbers *queries = evaluateAlong(sides[expected ? 1 : 0], last - 1);
      const auto countsFrom = [](const Numbers &numbers, Number first) {
        return llvm::all_of(numbers, [&](Number x) { return x == first++; });
      };
      const bool isStrict = (function == Function::Lt) == expected;
      if (keys && queries && countsFrom(*keys, keys->front()) &&
          countsFrom(*queries, keys->front() + (isStrict ? 1 : 0)))
        return true;
    }
    return holdsTriangle(test, [&](Number x, bool visible) {
      return ((x != 0) == expected) == visible;
    });
  }

  graph::Builder &b;
  Evaluator evaluator{int64_t{1} << 22};
  std::list<Numbers> lines;
  SmallVector<Value> biases;
};

/// Matches backwards from the product of attention's weights and values.
class AttentionMatcher {
public:
  AttentionMatcher(graph::Builder &b, const DenseSet<Value> &inactive)
      : b(b), inactive(inactive), mask(b) {}

  Value raise(MatmulOp mixing) {
    const int64_t rank = rankOf(mixing);
    const Value scores =
        rank == 3 || rank == 4 ? matchWeights(mixing.getLhs()) : nullptr;
    MatmulOp scoring = scores ? matchScores(scores) : nullptr;
    if (!scoring)
      return nullptr;
    Value query = scoring.getLhs();
    Value key = b.swapAxes(scoring.getRhs(), rank - 2, rank - 1);
    while (takeFactor(b, query, scale) || takeFactor(b, key, scale)) {
    }
    query = positionsFirst(query);
    key = positionsFirst(key);
    Value value = positionsFirst(mixing.getRhs());
    shareHeads(key, value);

    const ArrayRef<int64_t> shape = shapeOf(query);
    const Shape perHead = {shape[0], shape[2]};
    Value randomKeys;
    if (dropout) {
      randomKeys = b.randomKey(dropout.getStream(), perHead);
      randomKeys = b.add(randomKeys, b.iota(perHead));
    }
    const Value bias = mask.buildBias();
    auto attention = b.make<AttentionOp>(
        typeOf(query).clone({shape[0], shape[1], shape[2], shapeOf(value)[3]}),
        typeOf(query).clone({shape[0], shape[2], shape[1]}), query, key, value,
        bias ? withHeadAxis(bias) : nullptr, randomKeys, /*blocks=*/nullptr,
        scale, mask.causal, dropout ? dropout.getRatio() : 0.0);
    return b.reshape(b.swapAxes(attention.getOutput(), 1, 2), shapeOf(mixing));
  }

private:
  /// The scores whose softmax the weights are.
  Value matchWeights(Value weights) {
    dropout = weights.getDefiningOp<DropoutOp>();
    weights = dropout ? dropout.getInput() : weights;
    // PyTorch zeroes the NaN rows of queries that see no key, as our op does.
    const ValueRange choice = matchMap(weights, Function::Select);
    if (!choice.empty() && splatOf(choice[1]) == 0 &&
        llvm::equal(matchMap(choice[0], Function::Ne),
                    ArrayRef{choice[2], choice[2]}))
      weights = choice[2];
    auto softmax = weights.getDefiningOp<SoftmaxOp>();
    return softmax && !softmax.getLog() ? softmax.getInput() : nullptr;
  }

  /// Takes off the mask and then the scale, which must not apply to the mask.
  MatmulOp matchScores(Value scores) {
    while (!scores.getDefiningOp<ViewLike>()) {
      const ValueRange sum = matchMap(scores, Function::Add);
      const auto bias = llvm::find_if(sum, [&](Value term) {
        return inactive.contains(term) && !leadsToProduct(term);
      });
      if (bias != sum.end()) {
        mask.addBias(*bias);
        scores = sum[bias == sum.begin() ? 1 : 0];
      } else if (const Value elsewhere = mask.takeSelection(scores)) {
        scores = elsewhere;
      } else {
        break;
      }
    }
    while (takeFactor(b, scores, scale)) {
    }
    return scores.getDefiningOp<MatmulOp>();
  }

  static bool leadsToProduct(Value value) {
    auto map = value.getDefiningOp<MapOp>();
    return map ? llvm::any_of(map.getInputs(), leadsToProduct)
               : value.getDefiningOp<MatmulOp>() != nullptr;
  }

  Value withHeadAxis(Value value) {
    Shape shape(shapeOf(value));
    if (shape.size() == 3)
      shape.insert(shape.begin() + 1, 1);
    return b.reshape(value, shape);
  }

  Value positionsFirst(Value value) {
    return b.swapAxes(withHeadAxis(value), 1, 2);
  }

  /// Undoes the repetition of heads that exporters write for grouped queries.
  void shareHeads(Value &key, Value &value) {
    const auto repeatsOf = [](Value tensor) {
      const Factors heads = layoutOf(tensor).axes[2];
      return !heads.empty() && heads.back().stride == 0 ? heads.back().size : 1;
    };
    const int64_t group = repeatsOf(key);
    if (group == 1 || group != repeatsOf(value))
      return;
    for (Value *tensor : {&key, &value}) {
      const ArrayRef<int64_t> s = shapeOf(*tensor);
      const Value apart =
          b.reshape(*tensor, {s[0], s[1], s[2] / group, group, s[3]});
      *tensor = b.compactViews(
          b.reshape(b.slice(apart, 3, 0, 1), {s[0], s[1], s[2] / group, s[3]}));
    }
  }

  graph::Builder &b;
  const DenseSet<Value> &inactive;
  Mask mask;
  DropoutOp dropout;
  double scale = 1;
};

struct RaiseAttention : impl::RaiseAttentionBase<RaiseAttention> {
  void runOnOperation() override {
    // Values made by this pass are in neither set, and so count as active.
    DenseSet<Value> inactive;
    for (EntryOp entry : getOperation().getOps<EntryOp>()) {
      const DenseSet<Value> active = findActiveValues(entry);
      for (Operation &op : *entry.getBody())
        for (const Value result : op.getResults())
          if (!active.contains(result))
            inactive.insert(result);
    }
    rewriteEach(getOperation(), [&](graph::Builder &b, Operation *op) -> Value {
      auto product = dyn_cast<MatmulOp>(op);
      return product ? AttentionMatcher(b, inactive).raise(product) : nullptr;
    });
  }
};

} // namespace
} // namespace memopt
