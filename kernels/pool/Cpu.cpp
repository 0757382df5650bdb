#include "cpu/Kernel.h"
#include "kernels/pool/Contract.h"

#include <algorithm>
#include <cmath>

namespace memopt::cpu::pool {
namespace {

void pool(const Call &call, const PoolForm &form, int64_t index) {
  const int64_t width = form.channels;
  std::vector<float> terms(width);
  std::vector<float> results;
  std::vector<int64_t> choices;
  for (int64_t window = 0; window < form.windows; ++window) {
    results.assign(width, form.takesMaximum ? -HUGE_VALF : 0);
    choices.assign(width, -1);
    for (int64_t tap = 0; tap < form.taps; ++tap) {
      const int64_t at = form.locate(window, tap);
      if (at < 0)
        continue;
      call.inputs[0].load((index * form.positions + at) * width, width,
                          terms.data(), DType::F32);
      for (int64_t i = 0; i < width; ++i) {
        if (!form.takesMaximum) {
          results[i] += terms[i] / static_cast<float>(form.taps);
        } else if (choices[i] < 0 || terms[i] > results[i] ||
                   std::isnan(terms[i])) {
          results[i] = terms[i];
          choices[i] = tap;
        }
      }
    }
    const int64_t first = (index * form.windows + window) * width;
    call.outputs[0].store(first, width, results.data(), DType::F32);
    if (form.takesMaximum)
      call.outputs[1].store(first, width, choices.data(), DType::I64);
  }
}

void spread(const Call &call, const PoolForm &form, int64_t index) {
  const int64_t width = form.channels;
  std::vector<float> sums(form.positions * width);
  std::vector<float> terms(width);
  std::vector<int64_t> choices(width);
  for (int64_t window = 0; window < form.windows; ++window) {
    const int64_t first = (index * form.windows + window) * width;
    call.inputs[0].load(first, width, terms.data(), DType::F32);
    if (form.takesMaximum)
      call.inputs[1].load(first, width, choices.data(), DType::I64);
    for (int64_t tap = 0; tap < form.taps; ++tap) {
      const int64_t at = form.locate(window, tap);
      for (int64_t i = 0; at >= 0 && i < width; ++i) {
        if (!form.takesMaximum)
          sums[at * width + i] += terms[i] / static_cast<float>(form.taps);
        else if (choices[i] == tap)
          sums[at * width + i] += terms[i];
      }
    }
  }
  call.outputs[0].store(index * std::ssize(sums), std::ssize(sums), sums.data(),
                        DType::F32);
}

} // namespace

void run(const Call &call) {
  const PoolForm form(call.launch);
  call.threads.forEach(form.batch, [&](int64_t index) {
    (form.isGradient ? spread : pool)(call, form, index);
  });
}

} // namespace memopt::cpu::pool
