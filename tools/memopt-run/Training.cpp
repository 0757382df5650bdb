#include "Training.h"

#include "Calls.h"
#include "Monitor.h"
#include "OutputFolder.h"
#include "Signals.h"

#include <cmath>
#include <numbers>

namespace memopt::run {
namespace {

/// The schedules of the Hugging Face Trainer; `step` counts from 0.
double learningRateAt(const Options &options, int64_t step, int64_t total) {
  const auto fraction = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  if (step < options.warmup)
    return options.learningRate * fraction(step, options.warmup);
  if (options.schedule == Schedule::Constant)
    return options.learningRate;
  const double done = fraction(step - options.warmup, total - options.warmup);
  return options.learningRate *
         (options.schedule == Schedule::Linear
              ? 1 - done
              : (1 + std::cos(std::numbers::pi * done)) / 2);
}

void runSteps(const Options &options, int64_t rank, memopt_session *session,
              memopt_dataset *data, memopt_dataset *evalData) {
  const memopt_info start = infoOf(session);
  const int64_t epochSteps =
      ceilDiv(memopt_dataset_rows(data), start.batch_rows);
  const int64_t total =
      options.steps > 0
          ? options.steps
          : checkedProduct(std::max<int64_t>(options.epochs, 1), epochSteps);

  if (options.resume && rank == 0)
    refuseToRewind(options.out, start.steps_done, total);
  if (start.steps_done >= total)
    std::clog << "the run is finished, at step " << start.steps_done << "\n";

  std::filesystem::path log = options.out / memopt_metrics_file;
  if (rank > 0)
    log.replace_extension(concat("rank-", rank, log.extension().string()));
  MetricsFile metrics(log, start.steps_done);
  Monitor monitor(start.steps_done, total);
  catchStopSignals();
  for (int64_t done = start.steps_done; done < total;) {
    memopt_step step = MEMOPT_INIT(memopt_step);
    step.learning_rate = learningRateAt(options, done, total);
    step.weight_decay = options.weightDecay;
    step.keep_order = options.noShuffle;
    step.wants_stop = isAskedToStop;

    StepRecord record{.result = MEMOPT_INIT(memopt_result),
                      .learningRate = step.learning_rate};
    record.seconds = takeStep(session, data, step, record.result);
    ++done;

    if (evalData && (done % epochSteps == 0 || done == total)) {
      memopt_result evaluation = MEMOPT_INIT(memopt_result);
      check(memopt_evaluate(session, evalData, &evaluation));
      record.evaluation = evaluation;
    }
    record.info = infoOf(session);
    metrics.append(record);
    monitor.observe(record);
    const bool stops = record.result.stops && done < total;
    // No checkpoint may be left that is older than the result.
    const bool hasCheckpoint = options.resume || options.saveEvery > 0;
    if (stops || (hasCheckpoint && done == total) ||
        (options.saveEvery > 0 && done % options.saveEvery == 0))
      check(memopt_save_checkpoint(
          session, (options.out / memopt_checkpoint_file).c_str()));
    if (stops) {
      monitor.clearBar();
      throw Stopped(concat("stopped after step ", done, " of ", total,
                           ", with a checkpoint; add --resume to go on"));
    }
  }
}

void saveResult(const Options &options, memopt_session *session) {
  const bool hasAdapter = infoOf(session).has_adapter != 0;
  const std::string weights = options.out / (hasAdapter ? kAdapter : kWeights);
  check(hasAdapter ? memopt_save_adapter(session, options.out.c_str())
                   : memopt_save_weights(session, weights.c_str()));
  std::clog << "wrote " << weights << "\n";
}

/// Keeps the steps since `firstStep` when something beside them has failed,
/// such as the data's file.
void tryToSave(const Options &options, memopt_session *session,
               int64_t firstStep) {
  memopt_info info = MEMOPT_INIT(memopt_info);
  if (memopt_get_info(session, &info) == MEMOPT_OK &&
      info.steps_done > firstStep &&
      memopt_save_checkpoint(
          session, (options.out / memopt_checkpoint_file).c_str()) == MEMOPT_OK)
    std::clog << "\nsaved a checkpoint of step " << info.steps_done
              << "; add --resume to go on\n";
}

} // namespace

void train(const Options &options, const memopt_job &job,
           memopt_session *session, memopt_dataset *data,
           memopt_dataset *evalData) {
  if (options.resume)
    check(memopt_load_checkpoint(
        session, (options.out / memopt_checkpoint_file).c_str()));
  for (const auto &[name, value] : options.hyperparameters)
    check(memopt_set_hyperparameter(session, name.c_str(), value));
  const int64_t firstStep = infoOf(session).steps_done;
  try {
    runSteps(options, job.rank, session, data, evalData);
    saveResult(options, session);
  } catch (const Stopped &) {
    throw;
  } catch (const Error &) {
    // Ranks save together, and the others do not know of this error.
    if (job.ranks == 1)
      tryToSave(options, session, firstStep);
    throw;
  }
}

} // namespace memopt::run
