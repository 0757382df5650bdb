// Einsum, as matrix products from left to right.

#include "Decompositions.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace memopt::import {
namespace {

/// A letter, or for an axis under the ellipsis its distance from the last one.
using Labels = Shape;

struct Factor {
  Value value;
  Labels labels;
};

constexpr StringLiteral kEllipsis = "...";

/// The ellipsis stands for `hidden` axes.
Labels parseLabels(StringRef term, int64_t hidden) {
  Labels labels;
  for (StringRef rest = term; !rest.empty();) {
    if (rest.consume_front(kEllipsis)) {
      for (; hidden > 0; --hidden)
        labels.push_back(-hidden);
    } else if (llvm::isAlpha(rest[0])) {
      labels.push_back(rest[0]);
      rest = rest.drop_front();
    } else {
      fail("'", term.str(), "' is no term of an equation");
    }
  }
  return labels;
}

Labels keepIf(const Labels &labels, function_ref<bool(int64_t)> test) {
  return llvm::filter_to_vector<4>(labels, test);
}

Labels join(Labels front, const Labels &back) {
  front.append(back);
  return front;
}

class Contraction {
public:
  explicit Contraction(const Node &n) : n(n), b(n.b) {
    std::string equation = n.text("equation", "");
    std::erase(equation, ' ');
    const auto [left, right] = StringRef(equation).split("->");
    SmallVector<StringRef> terms;
    left.split(terms, ',');
    if (std::ssize(terms) != n.inputCount())
      fail("its equation '", equation, "' needs one term for each input");
    if (n.inputCount() > limits::kRank)
      fail("it takes at most ", limits::kRank, " inputs");
    int64_t hidden = 0;
    for (int index = 0; index < n.inputCount(); ++index)
      hidden = std::max(hidden, addFactor(n.input(index), terms[index]));

    if (StringRef(equation).contains("->"))
      output = parseLabels(right, hidden);
    else
      for (const auto &[label, count] : uses)
        if (label < 0 || count == 1)
          output.push_back(label);
    for (const int64_t label : output)
      if (!sizes.contains(label) || llvm::count(output, label) > 1)
        fail("the result of '", equation, "' has a new or repeated letter");
  }

  Value build() {
    Factor result = simplify(factors[0], neededFrom(1));
    for (size_t next = 1; next < factors.size(); ++next) {
      const Labels later = neededFrom(next + 1);
      const Factor factor = simplify(factors[next], join(later, result.labels));
      result = simplify(result, join(later, factor.labels));
      result = multiply(result, factor, later);
    }
    return b.cast(arrange(result, output, shapeFor(output)),
                  elementOf(n.input(0)));
  }

private:
  /// Returns how many axes the term's ellipsis has.
  int64_t addFactor(Value value, StringRef term) {
    const int64_t hidden = rankOf(value) - std::ssize(parseLabels(term, 0));
    const Labels labels = parseLabels(term, hidden);
    if (std::ssize(labels) != rankOf(value))
      fail("the term '", term.str(), "' does not suit the shape ",
           describeShape(shapeOf(value)));
    for (const auto [label, size] : llvm::zip(labels, shapeOf(value))) {
      int64_t &known = sizes.try_emplace(label, size).first->second;
      known = broadcastOrFail(known, size)[0];
      ++uses[label];
    }
    factors.push_back({value, labels});
    return hidden;
  }

  /// The labels of the result, and of the factors from `next` on.
  Labels neededFrom(size_t next) const {
    Labels needed = output;
    for (const Factor &factor : llvm::drop_begin(factors, next))
      needed.append(factor.labels);
    return needed;
  }

  Shape shapeFor(const Labels &labels) const {
    return llvm::map_to_vector<4>(
        labels, [&](int64_t label) { return sizes.at(label); });
  }

  /// Takes diagonals, drops axes that broadcast, and sums those not needed.
  Factor simplify(const Factor &factor, const Labels &needed) {
    Value value = factor.value;
    const ArrayRef<int64_t> shape = shapeOf(value);
    Labels kept;
    Shape summed;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const int64_t label = factor.labels[axis];
      const int64_t first =
          llvm::find(factor.labels, label) - factor.labels.begin();
      if (shape[first] != shape[axis])
        fail("a diagonal needs axes of one size");
      if (first != axis)
        value = b.select(b.map(Function::Eq, {b.positions(shape, first),
                                              b.positions(shape, axis)}),
                         value, 0);
      if (first == axis && shape[axis] == sizes.at(label) &&
          llvm::is_contained(needed, label))
        kept.push_back(label);
      else
        summed.push_back(axis);
    }
    return {b.reshape(b.reduce(Reduction::Sum, value, summed), shapeFor(kept)),
            kept};
  }

  Value arrange(const Factor &factor, const Labels &order, const Shape &shape) {
    const Shape axes =
        llvm::map_to_vector<4>(order, [&](int64_t label) -> int64_t {
          return llvm::find(factor.labels, label) - factor.labels.begin();
        });
    return b.reshape(b.transpose(factor.value, axes), shape);
  }

  Factor multiply(const Factor &lhs, const Factor &rhs, const Labels &later) {
    const auto in = [](const Labels &labels) {
      return [&labels](int64_t label) {
        return llvm::is_contained(labels, label);
      };
    };
    const Labels shared = keepIf(lhs.labels, in(rhs.labels));
    const Labels batch = keepIf(shared, in(later));
    const Labels depth = keepIf(shared, std::not_fn(in(later)));
    const Labels rows = keepIf(lhs.labels, std::not_fn(in(shared)));
    const Labels columns = keepIf(rhs.labels, std::not_fn(in(shared)));
    const auto asMatrices = [&](const Factor &factor, const Labels &first,
                                const Labels &second) {
      Shape shape = shapeFor(batch);
      shape.append({productOf(shapeFor(first)), productOf(shapeFor(second))});
      return arrange(factor, join(join(batch, first), second), shape);
    };
    const Value left = asMatrices(lhs, rows, depth);
    const Value right = asMatrices(rhs, depth, columns);
    const Labels labels = join(join(batch, rows), columns);
    checkShape(shapeFor(labels));
    return {b.reshape(depth.empty() ? b.mul(left, right)
                                    : buildMatmul(b, left, right),
                      shapeFor(labels)),
            labels};
  }

  const Node &n;
  graph::Builder &b;
  std::vector<Factor> factors;
  Labels output;
  /// By label.
  std::map<int64_t, int64_t> sizes;
  std::map<int64_t, int64_t> uses;
};

} // namespace

void addEinsumLowerings(Lowerings &to) {
  to["Einsum"] = [](const Node &n) { return Contraction(n).build(); };
}

} // namespace memopt::import
