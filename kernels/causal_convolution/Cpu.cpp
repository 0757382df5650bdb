#include "cpu/Kernel.h"
#include "kernels/causal_convolution/Contract.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace memopt::cpu::causal_convolution {
namespace {

using Form = CausalConvolutionForm;

constexpr int64_t kWidth = 64;
using Line = std::array<float, kWidth>;

/// Up to kWidth channels, through all tokens.
class Channels {
public:
  Channels(const Call &call, const Form &form, int64_t first)
      : call(call), form(form), first(first),
        count(std::min(kWidth, form.channels - first)) {
    for (int64_t channel = 0; channel < count; ++channel)
      for (int64_t lag = 0; lag < form.taps; ++lag)
        call.inputs[Form::Filter].load(tapOf(channel, lag), 1,
                                       &filter[lag][channel], DType::F32);
    call.inputs[Form::Bias].load(first, count, bias.data(), DType::F32);
  }

  void run() {
    const int64_t length = call.shorten(form.length);
    for (int64_t row = 0; row < form.batch; ++row) {
      for (int64_t token = 0; token < length; ++token)
        visit(row * form.length, token);
      if (form.job == Form::Job::InputGradient)
        for (int64_t token = std::max<int64_t>(length - form.taps + 1, 0);
             token < length; ++token)
          finish(row * form.length, token);
    }
    if (form.job != Form::Job::FilterGradient)
      return;
    for (int64_t channel = 0; channel < count; ++channel)
      for (int64_t lag = 0; lag < form.taps; ++lag)
        call.outputs[0].store(tapOf(channel, lag), 1, &sums[lag][channel],
                              DType::F32);
    call.outputs[1].store(first, count, ofBias.data(), DType::F32);
  }

private:
  int64_t tapOf(int64_t channel, int64_t lag) const {
    return (first + channel + 1) * form.taps - 1 - lag;
  }
  int64_t placeOf(int64_t token) const { return token * form.channels + first; }

  static void addProducts(Line &to, const Line &lhs, const Line &rhs) {
    for (int64_t channel = 0; channel < kWidth; ++channel)
      to[channel] += lhs[channel] * rhs[channel];
  }

  void visit(int64_t start, int64_t token) {
    call.inputs[Form::Signal].load(placeOf(start + token), count,
                                   window[token % form.taps].data(),
                                   DType::F32);
    int64_t position = 0;
    call.inputs[Form::Positions].load(start + token, 1, &position, DType::I64);
    const int64_t reach =
        std::clamp<int64_t>(position, 0, std::min(token, form.taps - 1));
    const auto earlier = [&](int64_t lag) { return (token - lag) % form.taps; };
    Line total = bias;
    for (int64_t lag = 0; lag <= reach; ++lag)
      addProducts(total, filter[lag], window[earlier(lag)]);
    if (form.job == Form::Job::Output) {
      for (float &sum : std::span(total).first(form.hasSilu ? count : 0))
        sum /= 1 + std::exp(-sum);
      return call.outputs[0].store(placeOf(start + token), count, total.data(),
                                   DType::F32);
    }

    Line slope{};
    call.inputs[Form::OutputGradient].load(placeOf(start + token), count,
                                           slope.data(), DType::F32);
    for (int64_t channel = 0; channel < count; ++channel) {
      if (form.hasSilu) {
        const float gate = 1 / (1 + std::exp(-total[channel]));
        slope[channel] *= gate * (1 + total[channel] * (1 - gate));
      }
      ofBias[channel] += slope[channel];
    }
    const bool isOfInput = form.job == Form::Job::InputGradient;
    for (int64_t lag = 0; lag <= reach; ++lag)
      addProducts(sums[isOfInput ? earlier(lag) : lag], slope,
                  isOfInput ? filter[lag] : window[earlier(lag)]);
    if (isOfInput && token + 1 >= form.taps)
      finish(start, token + 1 - form.taps);
  }

  /// Stores the gradient of a token that no later one reaches.
  void finish(int64_t start, int64_t token) {
    Line &sum = sums[token % form.taps];
    call.outputs[0].store(placeOf(start + token), count, sum.data(),
                          DType::F32);
    sum = {};
  }

  const Call &call;
  const Form &form;
  int64_t first;
  int64_t count;
  /// The filter goes by how far back a tap reaches. The last tokens take the
  /// lines of the window in turn. The sums are of the gradient of either.
  std::array<Line, Form::kMostTaps> filter{}, window{}, sums{};
  Line bias{}, ofBias{};
};

} // namespace

void run(const Call &call) {
  const Form form(call.launch);
  call.threads.forEach(ceilDiv(form.channels, kWidth), [&](int64_t index) {
    Channels(call, form, index * kWidth).run();
  });
}

} // namespace memopt::cpu::causal_convolution
