// A thread slides the filters of kWidth channels along a run of kRun tokens, so
// it reads each element once, but for those at the run's ends.

using Line = float[kWidth];
constexpr int kPacks = kChannels / kWidth;
constexpr int kRuns = (kLength + kRun - 1) / kRun;
// The tokens whose loads are in flight together.
constexpr int kAhead = 4;

INLINE float sigmoid(float x) {
  return sizeof(Input::Element) == 2 ? quickDivide(1, 1 + quickExp(-x))
                                     : 1 / (1 + expf(-x));
}

// Index 0 is the latest token's.
INLINE void shift(Line (&lines)[kTaps], const Line &latest) {
  UNROLL for (int lag = kTaps - 1; lag >= 0; --lag)
    EACH_IN_PACK lines[lag][j] = lag > 0 ? lines[lag - 1][j] : latest[j];
}

struct Slider {
  INLINE explicit Slider(const Arguments &arguments)
      : arguments(arguments), channel(globalThread() % kPacks * kWidth),
        batch(globalThread() / kPacks / kRuns),
        first(globalThread() / kPacks % kRuns * kRun),
        length(shorten(arguments, kLength)), end(min(first + kRun, length)) {}

  INLINE bool isIdle() const { return batch >= kBatch || first >= length; }

  // Calls `visit(token, reach, result)` from the run's first token up to `stop`.
  // The result is the output, or in a gradient the slope before the activation,
  // which is 0 past the last token. A token reads `reach` earlier ones.
  template <typename Visit>
  INLINE void slide(int stop, Visit visit) {
    Line bias;
    EACH_IN_PACK bias[j] = widen(*Bias::at(arguments, channel + j));
    UNROLL for (int lag = 0; lag < kTaps; ++lag) {
      EACH_IN_PACK filter[lag][j] =
          widen(*Filter::at(arguments, channel + j, kTaps - 1 - lag));
      loadPack(window[lag],
               Input::at(arguments, batch, max(first - 1 - lag, 0)) + channel);
    }
#pragma unroll 1
    for (int start = first; start < stop; start += kAhead) {
      Line inputs[kAhead], slopes[kAhead];
      int reaches[kAhead];
      UNROLL for (int step = 0; step < kAhead; ++step) {
        const int token = min(start + step, length - 1);
        loadPack(inputs[step], Input::at(arguments, batch, token) + channel);
        if constexpr (kIsGradient)
          loadPack(slopes[step],
                   OutputGradient::at(arguments, batch, token) + channel);
        reaches[step] = min(*Positions::at(arguments, batch, token), token);
      }
      UNROLL for (int step = 0; step < kAhead; ++step) {
        const int token = start + step;
        shift(window, inputs[step]);
        Line result;
        EACH_IN_PACK {
          float sum = bias[j];
          UNROLL for (int lag = 0; lag < kTaps; ++lag)
            if (lag == 0 || lag <= reaches[step])
              sum += filter[lag][j] * window[lag][j];
          const float gate = kHasSilu ? sigmoid(sum) : 1;
          if constexpr (kIsGradient)
            result[j] = token < length
                            ? slopes[step][j] *
                                  (kHasSilu ? gate * (1 + sum * (1 - gate)) : 1)
                            : 0;
          else
            result[j] = sum * gate;
        }
        if (token < stop)
          visit(token, reaches[step], result);
      }
    }
  }

  INLINE void store(int token, const Line &line) const {
    storePack(Result::at(arguments, batch, token) + channel, line);
  }

  const Arguments &arguments;
  int channel, batch, first, length, end;
  Line filter[kTaps], window[kTaps];
};

INLINE void convolve(const Arguments &arguments) {
  Slider slider(arguments);
  if (!slider.isIdle())
    slider.slide(slider.end, [&](int token, int, const Line &output) {
      slider.store(token, output);
    });
}

INLINE void differentiateInput(const Arguments &arguments) {
  Slider slider(arguments);
  if (slider.isIdle())
    return;
  Line sums[kTaps] = {};
  slider.slide(slider.end + kTaps - 1, [&](int token, int reach,
                                           const Line &slope) {
    shift(sums, {});
    UNROLL for (int lag = 0; lag < kTaps; ++lag)
      if (lag == 0 || lag <= reach)
        EACH_IN_PACK sums[lag][j] += slider.filter[lag][j] * slope[j];
    if (token - (kTaps - 1) >= slider.first)
      slider.store(token - (kTaps - 1), sums[kTaps - 1]);
  });
}

// The workspace has, for each run, the sums of each tap and then of the bias.
INLINE float *partialSumsOf(const Arguments &arguments, int batch, int run) {
  return Workspace::at(arguments) +
         (i64{batch} * kRuns + run) * (kTaps + 1) * kChannels;
}

INLINE void differentiateFilter(const Arguments &arguments) {
  Slider slider(arguments);
  if (slider.isIdle())
    return;
  Line sums[kTaps + 1] = {};
  slider.slide(slider.end, [&](int, int reach, const Line &slope) {
    UNROLL for (int lag = 0; lag < kTaps; ++lag)
      if (lag == 0 || lag <= reach)
        EACH_IN_PACK sums[kTaps - 1 - lag][j] += slider.window[lag][j] * slope[j];
    EACH_IN_PACK sums[kTaps][j] += slope[j];
  });
  float *to = partialSumsOf(arguments, slider.batch, slider.first / kRun);
  UNROLL for (int tap = 0; tap <= kTaps; ++tap)
    storePack(to + i64{tap} * kChannels + slider.channel, sums[tap]);
}

INLINE void addRuns(const Arguments &arguments) {
  if (globalThread() >= i64{kTaps + 1} * kChannels)
    return;
  const int runs = (shorten(arguments, kLength) + kRun - 1) / kRun;
  float sum = 0;
  for (int batch = 0; batch < kBatch; ++batch)
    for (int run = 0; run < runs; ++run)
      sum += partialSumsOf(arguments, batch, run)[globalThread()];
  const int tap = globalThread() / kChannels;
  const int channel = globalThread() % kChannels;
  if (tap < kTaps)
    narrow(*Result::at(arguments, channel, tap), sum);
  else
    narrow(*BiasGradient::at(arguments, channel), sum);
}
