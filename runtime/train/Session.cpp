#include "train/Session.h"

#include "base/Error.h"
#include "base/Random.h"
#include "cuda/Toolkit.h"
#include "executor/ArenaChecker.h"
#include "weights/Adapter.h"
#include "weights/Weights.h"

#include <algorithm>
#include <array>
#include <utility>

namespace memopt {

static bool choosesGpu(const Program &program, const memopt_options &options) {
  return options.device == MEMOPT_DEVICE_CUDA ||
         (options.device == MEMOPT_DEVICE_AUTO && !program.modules.empty() &&
          cuda::findGpu());
}

static std::unique_ptr<Backend> createBackend(const Program &program,
                                              Peers &peers,
                                              const memopt_options &options) {
  if (peers.count() > 1)
    peers.requireSame(concat(serializeProgram(program),
                             choosesGpu(program, options), options.check, " ",
                             options.seed),
                      "program, device, --seed or --check");
  if (!choosesGpu(program, options))
    return createCpuBackend(program, peers);
  if (program.modules.empty())
    fail("the program was compiled for the target '", program.target,
         "' and has no GPU code; compile it for a GPU, or use --device=cpu");
  return createCudaBackend(program, peers, options.check == MEMOPT_CHECK_ON);
}

Session::Session(Program loaded, const WeightOptions &weights,
                 const memopt_options &options)
    : program(std::move(loaded)),
      peers(joinPeers(program.ranks,
                      options.rendezvous ? options.rendezvous : "")),
      source(program, weights),
      backend(createBackend(program, *peers, options)), feeder(*backend),
      deviceName(backend->name()),
      checksArena(options.check == MEMOPT_CHECK_ON
                      ? !choosesGpu(program, options)
                      : options.check != MEMOPT_CHECK_OFF),
      progress{options.seed, 0} {
  if (program.ranks > 1)
    deviceName +=
        concat(" as ", program.ranks, " ranks over ", peers->linkName());
  progress.frozenWeights = initializeVariables(*backend, program, source);
  for (std::string &warning : source.takeWarnings())
    warnings.push_back(std::move(warning));
}

memopt_info Session::info() {
  const MemoryUse use = backend->memoryUse();
  return {.size = sizeof(memopt_info),
          .device_name = deviceName.c_str(),
          .batch_rows = trains() ? batchRowsOf(*program.entries[0]) : 0,
          .steps_done = progress.stepsDone,
          .arena_bytes = program.arena_bytes + program.inbox_bytes,
          .peak_bytes = program.peak_bytes,
          .budget_bytes = program.budget_bytes,
          .device_bytes = use.bytes,
          .device_bytes_estimated = use.estimated,
          .has_adapter = hasAdapters(program)};
}

std::optional<std::string> Session::takeWarning() {
  if (warnings.empty())
    return std::nullopt;
  std::string warning = std::move(warnings.front());
  warnings.pop_front();
  return warning;
}

const Entry &Session::getEntry(std::string_view name) const {
  for (const auto &entry : program.entries)
    if (entry->name == name)
      return *entry;
  fail("the program has no entry '", name, "'",
       trains()
           ? ""
           : "; one that was compiled with --predict runs only with --predict");
}

bool Session::trains() const {
  return std::ranges::any_of(program.entries, [](const auto &entry) {
    return entry->name != entries::kPredict;
  });
}

int64_t Session::batchRowsOf(const Entry &entry) const {
  const Port *first = nullptr;
  for (const auto &port : entry.inputs) {
    if (port->view->shape.empty())
      continue;
    first = first ? first : port.get();
    if (port->view->shape[0] != first->view->shape[0])
      fail("the first axis of every input must be the batch, but '",
           first->name, "' has shape ", describeShape(first->view->shape),
           " and '", port->name, "' has ", describeShape(port->view->shape));
  }
  return first ? first->view->shape[0] * program.ranks : 1;
}

void Session::check(Dataset &dataset) {
  dataset.checkRows(getEntry(entries::kTrain));
}

void Session::run(const Entry &entry, PredictionWriter *predictions) {
  const auto runStep = [&](const Step &step) {
    if (step.launch->kernel == kEmit)
      predictions->takePart(step);
    else
      backend->runStep(entry, step);
  };
  if (checksArena)
    runChecked(*backend, program, entry, runStep);
  else if (isStreamed(entry))
    std::ranges::for_each(stepsOf(entry), runStep);
  else
    backend->run(entry);
}

void Session::runInOrder(
    const Entry &entry, Dataset &dataset,
    const std::function<void(std::span<const int64_t>)> &runBatch) {
  dataset.checkRows(entry);
  peers->requireSame(dataset.fingerprint(), "data");
  const int64_t batchRows = batchRowsOf(entry);
  for (int64_t step = 0; step * batchRows < dataset.rows(); ++step)
    runBatch(dataset.selectRows(step, batchRows, std::nullopt));
}

const Entry &Session::chooseBucket(const Entry &entry, const Dataset &dataset,
                                   std::span<const int64_t> rows) const {
  const std::vector<int64_t> lengths = dataset.lengthsOf(rows);
  return findBucket(program, entry,
                    lengths.empty() ? INT64_MAX : std::ranges::max(lengths));
}

void Session::warnIfRowsRepeat(const Entry &entry, const Dataset &dataset) {
  const int64_t batchRows = batchRowsOf(entry);
  if (dataset.rows() % batchRows == 0 ||
      std::ranges::any_of(entry.inputs, [](const auto &port) {
        return port->ignored.has_value();
      }))
    return;
  const std::string warning = concat(
      dataset.rows(), " rows do not fill batches of ", batchRows,
      ", and this loss cannot ignore a row, so the last batch repeats some");
  if (givenWarnings.insert(warning).second)
    warnings.push_back(warning);
}

const Variable *Session::findControl(std::string_view name) const {
  for (const auto &variable : program.variables) {
    if (variable->role != Role::Control)
      break;
    if (variable->name == name && variable->shape.empty())
      return variable.get();
  }
  return nullptr;
}

void Session::writeControl(std::string_view name, const void *value,
                           DType dtype) {
  if (const Variable *variable = findControl(name))
    uploadVariable(*backend, *variable,
                   viewValues({static_cast<const std::byte *>(value),
                               static_cast<size_t>(sizeOf(dtype))},
                              dtype));
}

double Session::readScalar(Address address, DType dtype) {
  std::array<std::byte, sizeof(double)> stored{};
  backend->read(address, std::span(stored).first(sizeOf(dtype)));
  double value = 0;
  convert(stored.data(), dtype, 1, &value, DType::F64, 1);
  return value;
}

double Session::readControl(std::string_view name, double absent) {
  const Variable *variable = findControl(name);
  return variable ? readScalar(backend->addressOf(*variable), variable->dtype)
                  : absent;
}

std::optional<double> Session::readOutput(const Entry &entry,
                                          std::string_view name) {
  for (const auto &port : entry.outputs)
    if (port->name == name)
      return readScalar(backend->addressOf(entry, *port->view),
                        port->view->dtype);
  return std::nullopt;
}

memopt_result Session::readLoss(const Entry &entry) {
  const std::optional<double> loss = readOutput(entry, entries::kLoss);
  if (!loss)
    fail("the entry '", entry.name, "' has no loss");
  return {.size = sizeof(memopt_result),
          .loss = *loss,
          .label_count = readControl(control::kLabelCount,
                                     static_cast<double>(batchRowsOf(entry))),
          .hits = readOutput(entry, entries::kHits).value_or(0),
          .scored_labels = readOutput(entry, entries::kScored).value_or(0)};
}

memopt_result Session::trainStep(Dataset &dataset, const memopt_step &step) {
  const Entry &entry = getEntry(entries::kTrain);
  dataset.checkRows(entry);
  warnIfRowsRepeat(entry, dataset);

  if (program.ranks > 1)
    peers->requireSame(concat(dataset.fingerprint(), std::hexfloat,
                              step.learning_rate, step.weight_decay,
                              step.keep_order),
                       "data, schedule, weight decay or shuffling");

  const uint64_t batches =
      Checksum()
          .add(concat(dataset.fingerprint(), " ", batchRowsOf(entry), " ",
                      step.keep_order != 0))
          .value();
  if (std::exchange(isResuming, false) && progress.stepsDone > 0 &&
      batches != progress.batches)
    warnings.emplace_back(
        "the checkpoint is from other data, another batch size or other "
        "shuffling, so the run does not go on as it would have");
  progress.batches = batches;

  const uint64_t randomKey =
      mixBits(mixBits(progress.seed) + progress.stepsDone);
  writeControl(control::kRandomKey, &randomKey, DType::I64);
  writeControl(control::kLearningRate, &step.learning_rate, DType::F64);
  writeControl(control::kWeightDecay, &step.weight_decay, DType::F64);
  const auto nextRows = [&] {
    return dataset.selectRows(progress.stepsDone, batchRowsOf(entry),
                              step.keep_order ? std::nullopt
                                              : std::optional(progress.seed));
  };
  const Entry &bucket = chooseBucket(entry, dataset, nextRows());
  const std::vector<int64_t> lengths = dataset.lengthsOf(nextRows());
  feeder.feed(bucket, dataset, nextRows());
  isMidStep = true;
  if (step.profiles)
    profile.add(bucket, backend->runTimed(bucket));
  else
    run(bucket);
  ++progress.stepsDone;
  feeder.prepare(chooseBucket(entry, dataset, nextRows()), dataset, nextRows());

  memopt_result result = readLoss(bucket);
  result.tokens = std::reduce(lengths.begin(), lengths.end());
  result.stops = peers->any(step.wants_stop != 0);
  result.gradient_norm = readControl(control::kGradientNorm, 0);
  result.skipped = readControl(control::kSkip, 0) != 0;
  if (result.skipped)
    stopIfPartlyApplied();
  else
    ++updates;
  isMidStep = false;
  return result;
}

/// With early updates, a gradient can prove not finite after others were used.
void Session::stopIfPartlyApplied() {
  const double before =
      std::exchange(updates, readControl(control::kUpdates, updates));
  if (updates != before)
    fail("a gradient of step ", progress.stepsDone,
         " is not finite. Its parameter is unchanged, but with --no-clip "
         "others were updated already, so the step cannot be skipped",
         "\nnote: check the data, lower --lr, or compile without --no-clip");
}

memopt_result Session::evaluate(Dataset &dataset) {
  const Entry &entry = getEntry(entries::kEvaluate);
  warnIfRowsRepeat(entry, dataset);
  memopt_result total = MEMOPT_INIT(memopt_result);
  runInOrder(entry, dataset, [&](std::span<const int64_t> rows) {
    const Entry &bucket = chooseBucket(entry, dataset, rows);
    feeder.feed(bucket, dataset, rows);
    run(bucket);
    const memopt_result batch = readLoss(bucket);
    total.hits += batch.hits;
    total.scored_labels += batch.scored_labels;
    total.loss += batch.loss * batch.label_count;
    total.label_count += batch.label_count;
  });
  if (total.label_count > 0)
    total.loss /= total.label_count;
  return total;
}

/// Needs no batch axis, so it serves any model.
void Session::predictOnce(const Entry &entry, Dataset &dataset,
                          const std::filesystem::path &path) {
  dataset.check(entry);
  for (const auto &port : entry.inputs)
    backend->write(backend->addressOf(entry, *port->view),
                   dataset.readWhole(*port));
  PredictionWriter writer(*backend, entry, 0, 0, path);
  writer.startBatch(0);
  run(entry, &writer);
  writer.finishBatch();
  writer.commit();
}

void Session::predict(Dataset &dataset, const std::filesystem::path &path) {
  const Entry &entry = getEntry(entries::kPredict);
  if (!trains() && program.ranks == 1 && dataset.isOneBatchOf(entry))
    return predictOnce(entry, dataset, path);
  const int64_t batchRows = batchRowsOf(entry);
  const bool isOneBatch =
      !trains() && program.ranks > 1 && dataset.rows() == batchRows;
  PredictionWriter writer(*backend, entry, isOneBatch ? 0 : batchRows,
                          dataset.rows(), path);
  runInOrder(entry, dataset, [&](std::span<const int64_t> rows) {
    writer.startBatch(std::ssize(rows));
    feeder.feed(entry, dataset, rows);
    run(entry, &writer);
    writer.finishBatch();
  });
  writer.commit();
}

void Session::saveWeights(const std::filesystem::path &path) {
  std::vector<PendingTensor> tensors;
  for (const auto &variable : program.variables)
    if (isModelState(program, *variable))
      tensors.push_back(exportParameter(*backend, source, *variable));
  saveTogether(*peers, tensors, {{"format", "pt"}}, path);
}

void Session::saveAdapter(const std::filesystem::path &folder) {
  memopt::saveAdapter(*backend, program, source, folder);
}

void Session::saveCheckpoint(const std::filesystem::path &path) {
  if (isMidStep)
    fail("the last step failed half way, so it cannot be a checkpoint");
  memopt::saveCheckpoint(*backend, program, progress, path);
}

void Session::loadCheckpoint(const std::filesystem::path &path) {
  progress =
      memopt::loadCheckpoint(*backend, program, progress.frozenWeights, path);
  updates = readControl(control::kUpdates, 0);
  isResuming = true;
  isMidStep = false;
}

} // namespace memopt
