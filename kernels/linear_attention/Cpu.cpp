// Token by token, as the op is defined. The gradient keeps a state for every
// sqrt(length) tokens, and computes those between them again.

#include "cpu/Kernel.h"
#include "kernels/linear_attention/Contract.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace memopt::cpu::linear_attention {
namespace {

using Form = LinearAttentionForm;
using Vector = std::vector<float>;
using Span = std::span<float>;
using Values = std::span<const float>;

/// In lanes, so that the compiler may use vector instructions.
float dot(Values lhs, Values rhs) {
  constexpr size_t kLanes = 8;
  std::array<float, kLanes> sums{};
  size_t first = 0;
  for (; first + kLanes <= lhs.size(); first += kLanes)
    for (size_t lane = 0; lane < kLanes; ++lane)
      sums[lane] += lhs[first + lane] * rhs[first + lane];
  for (; first < lhs.size(); ++first)
    sums[0] += lhs[first] * rhs[first];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void addScaled(Span to, float factor, Values from) {
  for (size_t index = 0; index < to.size(); ++index)
    to[index] += factor * from[index];
}

/// One head of one row. A state has a row of value features for each key
/// feature.
class Head {
public:
  Head(const Call &call, const Form &form, int64_t index)
      : call(call), form(form), index(index), length(call.shorten(form.length)),
        query(form.keySize), key(form.keySize), error(form.valueSize),
        decays(form.isByFeature ? form.keySize : 1), features(form.valueSize) {}

  void runForward() {
    Vector state = loadState(Form::State);
    for (int64_t token = 0; token < length; ++token) {
      advance(state, token);
      recall(features, state, query);
      store(0, token, features);
    }
    storeState(state);
  }

  void runBackward() {
    const auto stride = static_cast<int64_t>(std::sqrt(length)) + 1;
    std::vector<Vector> kept;
    Vector state = loadState(Form::State);
    for (int64_t token = 0; token < length; ++token) {
      if (token % stride == 0)
        kept.push_back(state);
      advance(state, token);
    }
    Vector gradient = loadState(Form::LastStateGradient);
    std::vector<Vector> between(stride);
    for (; !kept.empty(); kept.pop_back()) {
      const int64_t first = (std::ssize(kept) - 1) * stride;
      const int64_t count = std::min(stride, length - first);
      between[0] = std::move(kept.back());
      for (int64_t step = 1; step < count; ++step) {
        between[step] = between[step - 1];
        advance(between[step], first + step - 1);
      }
      for (int64_t step = count; step-- > 0;)
        retreat(gradient, between[step], first + step);
    }
    storeState(gradient);
  }

private:
  Span rowOf(Span state, int64_t feature) const {
    return state.subspan(feature * form.valueSize, form.valueSize);
  }

  /// What one decay applies to.
  Span partOf(Span state, size_t part) const {
    const size_t size = state.size() / decays.size();
    return state.subspan(part * size, size);
  }

  /// A decay of 0 leaves nothing, even of what is not finite.
  void applyDecays(Span state) const {
    for (size_t part = 0; part < decays.size(); ++part)
      for (const float decay = decays[part];
           float &element : partOf(state, part))
        element = decay == 0 ? 0 : decay * element;
  }

  void recall(Span to, Span state, Values probe) const {
    std::ranges::fill(to, 0.0F);
    for (int64_t feature = 0; feature < form.keySize; ++feature)
      addScaled(to, probe[feature], rowOf(state, feature));
  }

  void write(Span state, float factor, Values keys, Values values) const {
    for (int64_t feature = 0; feature < form.keySize; ++feature)
      addScaled(rowOf(state, feature), factor * keys[feature], values);
  }

  /// Reads a token, decays the state, and finds what the token would write.
  void meet(Span state, int64_t token) {
    load(Form::Query, token, query);
    load(Form::Key, token, key);
    load(Form::Value, token, error);
    load(Form::Rate, token, {&rate, 1});
    load(Form::Decay, token, decays);
    for (float &feature : query)
      feature *= form.scale;
    for (float &decay : decays)
      decay = std::exp(decay);
    applyDecays(state);
    if (form.isDelta) {
      recall(features, state, key);
      addScaled(error, -1, features);
    }
  }

  void advance(Span state, int64_t token) {
    meet(state, token);
    write(state, rate, key, error);
  }

  /// From the gradient of the state after a token to that of the one `before`.
  void retreat(Span gradient, Span before, int64_t token) {
    meet(before, token);
    load(Form::OutputGradient, token, features);
    write(gradient, 1, query, features);
    ofKeys.resize(form.keySize);
    const float overlap = rate * dot(error, features);
    for (int64_t feature = 0; feature < form.keySize; ++feature)
      ofKeys[feature] = form.scale * (dot(rowOf(before, feature), features) +
                                      overlap * key[feature]);
    store(Form::Query, token, ofKeys);

    recall(features, gradient, key);
    const float ofRate = dot(features, error);
    store(Form::Rate, token, {&ofRate, 1});
    for (float &feature : features)
      feature *= rate;
    store(Form::Value, token, features);
    for (int64_t feature = 0; feature < form.keySize; ++feature)
      ofKeys[feature] =
          rate * dot(rowOf(gradient, feature), error) -
          (form.isDelta ? dot(rowOf(before, feature), features) : 0);
    store(Form::Key, token, ofKeys);

    if (form.isDelta)
      write(gradient, -1, key, features);
    ofKeys.resize(decays.size());
    for (size_t part = 0; part < decays.size(); ++part)
      ofKeys[part] = dot(partOf(gradient, part), partOf(before, part));
    store(Form::Decay, token, ofKeys);
    applyDecays(gradient);
  }

  /// Where the token's features start, in a tensor that may have fewer heads.
  int64_t placeOf(const Tensor &tensor, int64_t token, size_t size) const {
    const int64_t heads = tensor.view->shape[2];
    return ((index / form.heads * form.length + token) * heads +
            index % form.heads / (form.heads / heads)) *
           static_cast<int64_t>(size);
  }

  void load(size_t input, int64_t token, Span to) const {
    const Tensor &tensor = call.inputs[input];
    tensor.load(placeOf(tensor, token, to.size()), std::ssize(to), to.data(),
                DType::F32);
  }

  void store(size_t output, int64_t token, Values from) const {
    const Tensor &tensor = call.outputs[output];
    tensor.store(placeOf(tensor, token, from.size()), std::ssize(from),
                 from.data(), DType::F32);
  }

  Vector loadState(size_t input) const {
    Vector state(form.keySize * form.valueSize);
    call.inputs[input].load(index * std::ssize(state), std::ssize(state),
                            state.data(), DType::F32);
    return state;
  }

  void storeState(const Vector &state) const {
    call.outputs.back().store(index * std::ssize(state), std::ssize(state),
                              state.data(), DType::F32);
  }

  const Call &call;
  const Form &form;
  int64_t index;
  int64_t length;
  /// Of the token that was met last. The query is scaled.
  Vector query, key, error, decays;
  float rate = 1;
  Vector features, ofKeys;
};

} // namespace

void run(const Call &call) {
  const Form form(call.launch);
  call.threads.forEach(form.batch * form.heads, [&](int64_t index) {
    Head head(call, form, index);
    if (form.isGradient)
      head.runBackward();
    else
      head.runForward();
  });
}

} // namespace memopt::cpu::linear_attention
