#include "base/Error.h"
#include "cuda/Cards.h"
#include "cuda/HostMemory.h"
#include "cuda/OverBudget.h"
#include "executor/HostArena.h"
#include "train/Session.h"
#include "weights/Merge.h"

#include <algorithm>
#include <cstring>

struct memopt_session {
  memopt::Session session;
  /// What the last call returned.
  std::string text;
};

struct memopt_dataset {
  memopt::Dataset dataset;
};

namespace {

thread_local std::string lastError;
thread_local memopt_shortfall lastShortfall = MEMOPT_INIT(memopt_shortfall);

/// Runs `action`, if no argument is null, and keeps its exceptions out of C.
template <typename Action>
memopt_status guard(std::initializer_list<const void *> arguments,
                    const Action &action) noexcept {
  try {
    if (std::ranges::count(arguments, nullptr) > 0)
      memopt::fail("a required argument is null");
    action();
    return MEMOPT_OK;
  } catch (const std::exception &error) {
    lastError = error.what();
    const auto *over = dynamic_cast<const memopt::cuda::OverBudget *>(&error);
    lastShortfall =
        over ? over->shortfall : memopt_shortfall{sizeof(memopt_shortfall)};
    return static_cast<memopt_status>(memopt::exitStatusOf(error));
  }
}

/// Each kind of `make` keeps its own last text.
template <typename Make>
memopt_status giveText(const char **answer, const Make &make) {
  return guard({static_cast<void *>(answer)}, [&] {
    thread_local std::string text;
    text = make();
    *answer = text.c_str();
  });
}

/// Copies the fields that both sides know of.
template <typename Struct>
void copyShared(const Struct &from, Struct &to) {
  const size_t size = to.size;
  if (std::min(size, from.size) < sizeof(size_t))
    memopt::fail("a struct has no size; make it with MEMOPT_INIT");
  std::memcpy(&to, &from, std::min(size, from.size));
  to.size = size;
}

template <typename Struct>
Struct withDefaults(const Struct *given) {
  Struct complete = MEMOPT_INIT(Struct);
  if (given)
    copyShared(*given, complete);
  return complete;
}

memopt::HostTensor readTensor(const memopt_tensor *given) {
  using namespace memopt;
  const memopt_tensor tensor = withDefaults(given);
  require(tensor.name && tensor.dtype && tensor.rank >= 0 &&
              (tensor.shape || tensor.rank == 0),
          "a tensor needs a name, a type and a shape");
  const std::optional<DType> dtype = parseDType(tensor.dtype);
  if (!dtype)
    fail("'", tensor.name, "' has the unknown type ", tensor.dtype);
  const std::span shape(tensor.shape, tensor.rank);
  const int64_t bytes = checkedProduct(countElements(shape), sizeOf(*dtype));
  require(tensor.data || bytes == 0, "'", tensor.name, "' has no data");
  return {tensor.name,
          *dtype,
          {shape.begin(), shape.end()},
          std::span(static_cast<std::byte *>(tensor.data), bytes)};
}

memopt::WeightOptions findWeights(const char *program,
                                  const memopt_options &options) {
  return {options.weights ? options.weights : "",
          options.adapter ? options.adapter : "",
          std::filesystem::path(program).parent_path(), options.seed};
}

} // namespace

const char *const memopt_checkpoint_file = "checkpoint.safetensors";
const char *const memopt_metrics_file = "metrics.jsonl";

const char *memopt_last_error() { return lastError.c_str(); }

memopt_status memopt_last_shortfall(memopt_shortfall *shortfall) {
  return guard({shortfall}, [&] { copyShared(lastShortfall, *shortfall); });
}

memopt_status memopt_get_job(const char *program, memopt_job *job) {
  return guard({job}, [&] {
    const auto placement = memopt::Placement::find();
    copyShared(memopt_job{sizeof(memopt_job),
                          program ? memopt::loadProgram(program).ranks : 0,
                          placement.ranks, placement.rank},
               *job);
  });
}

memopt_status memopt_get_host(memopt_host *host) {
  using namespace memopt;
  return guard({host}, [&] {
    const int64_t beside =
        cuda::measureResidentBytes() - HostArena::countHeldInProcess();
    copyShared(
        memopt_host{sizeof(memopt_host),
                    cuda::spareHostBytes(HostArena::countHeldOnMachine()),
                    std::max<int64_t>(beside, 0)},
        *host);
  });
}

memopt_status memopt_open(const char *program, const memopt_options *options,
                          memopt_session **session) {
  return guard({program, static_cast<void *>(session)}, [&] {
    const memopt_options settings = withDefaults(options);
    memopt::Program loaded = memopt::loadProgram(program);
    if (settings.budget_bytes > 0)
      loaded.budget_bytes = settings.budget_bytes;
    *session = new memopt_session{
        {std::move(loaded), findWeights(program, settings), settings}};
  });
}

void memopt_close(memopt_session *session) { delete session; }

memopt_status memopt_get_info(memopt_session *session, memopt_info *info) {
  return guard({session, info},
               [&] { copyShared(session->session.info(), *info); });
}

const char *memopt_next_warning(memopt_session *session) {
  auto warning = session ? session->session.takeWarning() : std::nullopt;
  if (!warning)
    return nullptr;
  session->text = std::move(*warning);
  return session->text.c_str();
}

memopt_status memopt_dataset_open(const char *path, memopt_dataset **dataset) {
  return guard({path, static_cast<void *>(dataset)},
               [&] { *dataset = new memopt_dataset{memopt::Dataset(path)}; });
}

memopt_status memopt_dataset_wrap(const memopt_tensor *tensors, int64_t count,
                                  memopt_dataset **dataset) {
  return guard({tensors, static_cast<void *>(dataset)}, [&] {
    std::vector<memopt::HostTensor> all;
    // The caller's struct may be of another size than ours.
    for (const auto *next = reinterpret_cast<const char *>(tensors);
         std::ssize(all) < count; next += tensors->size)
      all.push_back(readTensor(reinterpret_cast<const memopt_tensor *>(next)));
    *dataset = new memopt_dataset{memopt::Dataset(all)};
  });
}

void memopt_dataset_close(memopt_dataset *dataset) { delete dataset; }

int64_t memopt_dataset_rows(const memopt_dataset *dataset) {
  return dataset ? dataset->dataset.rows() : 0;
}

memopt_status memopt_check_dataset(memopt_session *session,
                                   memopt_dataset *dataset) {
  return guard({session, dataset},
               [&] { session->session.check(dataset->dataset); });
}

memopt_status memopt_train_step(memopt_session *session,
                                memopt_dataset *dataset,
                                const memopt_step *step,
                                memopt_result *result) {
  return guard({session, dataset, step, result}, [&] {
    copyShared(session->session.trainStep(dataset->dataset, withDefaults(step)),
               *result);
  });
}

memopt_status memopt_train_batch(memopt_session *session, memopt_dataset *batch,
                                 const memopt_step *step,
                                 memopt_result *result) {
  return guard({session, batch, step, result}, [&] {
    const memopt_step own = withDefaults(step);
    copyShared(
        session->session.trainBatch(
            batch->dataset, own.next ? &own.next->dataset : nullptr, own),
        *result);
  });
}

memopt_status memopt_shuffle_rows(uint64_t seed, int64_t epoch, int64_t count,
                                  int64_t *order) {
  return guard({order}, [&] {
    memopt::shuffleRows(seed, epoch,
                        std::span(order, std::max<int64_t>(count, 0)));
  });
}

memopt_status memopt_set_hyperparameter(memopt_session *session,
                                        const char *name, double value) {
  return guard({session, name},
               [&] { session->session.setHyperparameter(name, value); });
}

memopt_status memopt_get_profile(memopt_session *session,
                                 const char **profile) {
  return guard({session, static_cast<void *>(profile)}, [&] {
    session->text = session->session.describeProfile();
    *profile = session->text.c_str();
  });
}

memopt_status memopt_evaluate(memopt_session *session, memopt_dataset *dataset,
                              memopt_result *result) {
  return guard({session, dataset, result}, [&] {
    copyShared(session->session.evaluate(dataset->dataset), *result);
  });
}

memopt_status memopt_predict(memopt_session *session, memopt_dataset *dataset,
                             const char *path) {
  return guard({session, dataset, path},
               [&] { session->session.predict(dataset->dataset, path); });
}

memopt_status memopt_save_weights(memopt_session *session, const char *path) {
  return guard({session, path}, [&] { session->session.saveWeights(path); });
}

memopt_status memopt_save_adapter(memopt_session *session, const char *folder) {
  return guard({session, folder},
               [&] { session->session.saveAdapter(folder); });
}

memopt_status memopt_save_checkpoint(memopt_session *session,
                                     const char *path) {
  return guard({session, path}, [&] { session->session.saveCheckpoint(path); });
}

memopt_status memopt_load_checkpoint(memopt_session *session,
                                     const char *path) {
  return guard({session, path}, [&] { session->session.loadCheckpoint(path); });
}

memopt_status memopt_merge_adapter(const char *program,
                                   const memopt_options *options,
                                   const char *folder) {
  return guard({program, options, folder}, [&] {
    const memopt::Program loaded = memopt::loadProgram(program);
    memopt::WeightSource source(loaded,
                                findWeights(program, withDefaults(options)));
    memopt::mergeAdapter(loaded, source, folder);
  });
}

memopt_status memopt_probe(const char **profile) {
  return memopt_probe_within(0, profile);
}

memopt_status memopt_probe_within(int64_t budget, const char **profile) {
  return giveText(profile, [&] {
    memopt::require(budget >= 0, "a budget cannot be negative");
    return memopt::probeGpu(budget);
  });
}

memopt_status memopt_list_cards(const char **json) {
  return giveText(json, [] { return memopt::cuda::listCards(); });
}

memopt_status memopt_list_libraries(const char **json) {
  return giveText(json, [] { return memopt::cuda::listLibraries(); });
}

memopt_status memopt_describe_program(const char *program, const char **json) {
  return giveText(json, [&] {
    memopt::require(program != nullptr, "a program's path cannot be null");
    return memopt::describeInterface(memopt::loadProgram(program));
  });
}

memopt_status memopt_describe(memopt_session *session, const char **json) {
  return guard({session, static_cast<void *>(json)}, [&] {
    session->text = session->session.describe();
    *json = session->text.c_str();
  });
}

memopt_status memopt_broadcast(memopt_session *session, void *data,
                               int64_t size) {
  return guard({session, data}, [&] {
    memopt::require(size >= 0, "a size cannot be negative");
    session->session.broadcast(
        {static_cast<std::byte *>(data), static_cast<size_t>(size)});
  });
}

memopt_status memopt_bind(memopt_session *session, const char *entry,
                          const memopt_tensor *input) {
  return guard({session, entry, input}, [&] {
    memopt::Executor &executor = session->session.executor();
    executor.bind(executor.getEntry(entry), readTensor(input));
  });
}

memopt_status memopt_run(memopt_session *session, const char *entry) {
  return guard({session, entry}, [&] { session->session.runEntry(entry); });
}

memopt_status memopt_read_output(memopt_session *session, const char *entry,
                                 const memopt_tensor *output) {
  return guard({session, entry, output}, [&] {
    memopt::Executor &executor = session->session.executor();
    executor.readOutput(executor.getEntry(entry), readTensor(output));
  });
}

memopt_status memopt_read_variable(memopt_session *session,
                                   const memopt_tensor *variable) {
  return guard({session, variable}, [&] {
    session->session.executor().readVariable(readTensor(variable));
  });
}

memopt_status memopt_write_variable(memopt_session *session,
                                    const memopt_tensor *variable) {
  return guard({session, variable}, [&] {
    session->session.executor().writeVariable(readTensor(variable));
  });
}
