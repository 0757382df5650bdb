#include "cpu/Kernel.h"
#include "kernels/selective_scan/Contract.h"

#include <algorithm>
#include <cmath>

namespace memopt::cpu::selective_scan {
namespace {

using Form = SelectiveScanForm;
using Vector = std::vector<float>;

/// Goes through the channels of one row, one at a time.
class Scanner {
public:
  Scanner(const Call &call, const Form &form, int64_t row)
      : call(call), form(form), row(row), length(call.shorten(form.length)),
        keys(loadRow(Form::Key, form.features)),
        queries(loadRow(Form::Query, form.features)),
        positions(loadRow(Form::Positions, 1)), decays(form.features),
        kept(keys.size()), states(keys.size()) {
    if (form.isGradient)
      ofKeys = ofQueries = Vector(keys.size());
  }

  void scan(int64_t channel) {
    call.inputs[Form::Decay].load(channel * form.features, form.features,
                                  decays.data(), DType::F32);
    for (int64_t token = 0; token < length; ++token) {
      const float step = load(Form::Step, token, channel);
      const float written = step * load(Form::Signal, token, channel);
      const bool starts = token == 0 || positions[token] <= 0;
      float output = 0;
      for (int64_t feature = 0; feature < form.features; ++feature) {
        const int64_t at = token * form.features + feature;
        kept[at] = starts ? 0 : std::exp(step * decays[feature]);
        states[at] = recall(at) + written * keys[at];
        output += states[at] * queries[at];
      }
      if (!form.isGradient)
        store(0, token, channel, output);
    }
    if (form.isGradient)
      scanBack(channel);
  }

  /// The gradients of keys and queries, from the channels so far.
  Vector ofKeys, ofQueries;

private:
  /// What is left at a token of the state before it.
  float recall(int64_t at) const {
    return kept[at] == 0 ? 0 : kept[at] * states[at - form.features];
  }

  void scanBack(int64_t channel) {
    Vector gradient(form.features);
    Vector ofDecays(form.features);
    for (int64_t token = length; token-- > 0;) {
      const float step = load(Form::Step, token, channel);
      const float input = load(Form::Signal, token, channel);
      const float slope = load(Form::OutputGradient, token, channel);
      float ofWritten = 0;
      float ofStep = 0;
      for (int64_t feature = 0; feature < form.features; ++feature) {
        const int64_t at = token * form.features + feature;
        const float total = gradient[feature] + slope * queries[at];
        ofQueries[at] += slope * states[at];
        ofKeys[at] += total * step * input;
        ofWritten += total * keys[at];
        ofStep += total * recall(at) * decays[feature];
        ofDecays[feature] += total * recall(at) * step;
        gradient[feature] = total * kept[at];
      }
      store(Form::Signal, token, channel, ofWritten * step);
      store(Form::Step, token, channel, ofStep + ofWritten * input);
    }
    call.outputs[Form::Decay].store((row * form.channels + channel) *
                                        form.features,
                                    form.features, ofDecays.data(), DType::F32);
  }

  Vector loadRow(size_t input, int64_t width) const {
    Vector all(length * width);
    call.inputs[input].load(row * form.length * width, std::ssize(all),
                            all.data(), DType::F32);
    return all;
  }

  int64_t placeOf(int64_t token, int64_t channel) const {
    return (row * form.length + token) * form.channels + channel;
  }
  float load(size_t input, int64_t token, int64_t channel) const {
    float value = 0;
    call.inputs[input].load(placeOf(token, channel), 1, &value, DType::F32);
    return value;
  }
  void store(size_t output, int64_t token, int64_t channel, float value) const {
    call.outputs[output].store(placeOf(token, channel), 1, &value, DType::F32);
  }

  const Call &call;
  const Form &form;
  int64_t row;
  int64_t length;
  Vector keys, queries, positions;
  /// Of the channel. At each token, the share of the state that is kept.
  Vector decays, kept, states;
};

} // namespace

void run(const Call &call) {
  const Form form(call.launch);
  // The order of the sums must not depend on the number of threads.
  const int64_t parts = std::min<int64_t>(ceilDiv(form.channels, 16), 32);
  for (int64_t row = 0; row < form.batch; ++row) {
    std::vector<Vector> ofKeys(parts);
    std::vector<Vector> ofQueries(parts);
    call.threads.forEach(parts, [&](int64_t part) {
      Scanner scanner(call, form, row);
      for (int64_t channel = form.channels * part / parts;
           channel < form.channels * (part + 1) / parts; ++channel)
        scanner.scan(channel);
      ofKeys[part] = std::move(scanner.ofKeys);
      ofQueries[part] = std::move(scanner.ofQueries);
    });
    if (!form.isGradient)
      continue;
    for (const size_t output : {Form::Key, Form::Query}) {
      std::vector<Vector> &terms = output == Form::Key ? ofKeys : ofQueries;
      Vector &sums = terms.front();
      for (const Vector &term : std::span(terms).subspan(1))
        std::ranges::transform(sums, term, sums.begin(), std::plus());
      call.outputs[output].store(row * form.length * form.features,
                                 std::ssize(sums), sums.data(), DType::F32);
    }
  }
}

} // namespace memopt::cpu::selective_scan
