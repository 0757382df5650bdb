/* The C API of the memopt runtime.
 *
 * A session holds one program and its state on one device. It may be used by
 * one thread at a time. Structs that the library reads or fills start with
 * their size, so that fields can be appended without breaking callers: make
 * them with MEMOPT_INIT, which zeroes the rest. Zero is every field's default.
 *
 * The calls from memopt_describe on are the executor: they set inputs, run an
 * entry and read what it gives. Training on datasets is built on them.
 *
 * A program for several GPUs has a process for each, which a launcher starts.
 * All of them open a session, and make the same calls to train, evaluate,
 * predict and save, with the same data. Results are those of the whole batch,
 * and rank 0 writes the files.
 */
#ifndef MEMOPT_MEMOPT_H
#define MEMOPT_MEMOPT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* C has its own naming, and its enums are ints.
 * NOLINTBEGIN(readability-identifier-naming, performance-enum-size) */

#define MEMOPT_API __attribute__((visibility("default")))
#define MEMOPT_INIT(type) {sizeof(type)}

/* These are also the exit statuses of the tools. */
typedef enum {
  MEMOPT_OK = 0,
  MEMOPT_FAILED = 1,
  MEMOPT_DOES_NOT_FIT = 3
} memopt_status;

typedef enum {
  MEMOPT_DEVICE_AUTO = 0, /* CUDA where there is a GPU, else the CPU */
  MEMOPT_DEVICE_CPU = 1,
  MEMOPT_DEVICE_CUDA = 2
} memopt_device;

typedef enum {
  MEMOPT_CHECK_OFF = 0,
  /* On the CPU this is MEMOPT_CHECK_ARENA. On a GPU each buffer gets its own
   * allocation, outside the budget, so that compute-sanitizer sees overruns. */
  MEMOPT_CHECK_ON = 1,
  /* Fills dead slices with NaN, and checks the bytes around each result. */
  MEMOPT_CHECK_ARENA = 2
} memopt_check;

typedef struct memopt_session memopt_session;
typedef struct memopt_dataset memopt_dataset;

/* A dense tensor in the caller's memory. */
typedef struct {
  size_t size;
  const char *name;
  const char *dtype; /* as in safetensors: "F32", "BF16", "I64", "BOOL", ... */
  int64_t rank;
  const int64_t *shape;
  void *data;
} memopt_tensor;

typedef struct {
  size_t size;
  memopt_device device;
  memopt_check check;
  /* A safetensors file, index or folder; "random"; or NULL for the place where
   * the imported model had its weights. */
  const char *weights;
  /* Decides dropout, the order of rows and random weights. */
  uint64_t seed;
  /* The folder of a PEFT adapter to start from, or NULL. */
  const char *adapter;
  /* HOST:PORT at which rank 0 waits for the others, or NULL for the launcher's.
   */
  const char *rendezvous;
  /* The caller has started all ranks on this machine, with no launcher. It then
   * gives each its `rank`, and a rendezvous. */
  int starts_ranks;
  int64_t rank;
  /* Replaces the program's budget, if that leaves room for what else this
   * process holds on the device. */
  int64_t budget_bytes;
} memopt_options;

typedef struct {
  size_t size;
  int64_t ranks; /* that the program needs */
  /* What torchrun, mpirun or srun has started; 1 and 0 without a launcher. */
  int64_t started_ranks;
  int64_t rank;
} memopt_job;

typedef struct {
  size_t size;
  const char *device_name; /* valid until the session is closed */
  int64_t batch_rows;
  int64_t steps_done;
  int64_t arena_bytes;
  int64_t peak_bytes;   /* as planned */
  int64_t budget_bytes; /* 0 for none */
  /* The driver's figure for this process; on the CPU, the arena. */
  int64_t device_bytes;
  /* The driver has no such figure, and the card's change in use stands in. */
  int device_bytes_estimated;
  /* The program has LoRA adapters, which memopt_save_adapter saves. */
  int has_adapter;
  /* The most host memory that this process has had resident so far. */
  int64_t host_peak_bytes;
} memopt_info;

typedef struct {
  size_t size;
  /* The default of --host-budget for this machine's GPUs together, once this
   * process has closed its sessions. */
  int64_t spare_bytes;
  /* What this process has resident beside them. */
  int64_t caller_bytes;
} memopt_host;

/* Of a program that memopt_open found to need more than its budget. */
typedef struct {
  size_t size;
  int64_t needed_bytes; /* on the rank that needs most */
  int64_t budget_bytes;
  int64_t planned_bytes;
  /* What the process held when CUDA had started, which no plan lowers. */
  int64_t startup_bytes;
} memopt_shortfall;

typedef struct {
  size_t size;
  double learning_rate;
  double weight_decay;
  int keep_order; /* take the rows as stored, not shuffled */
  int wants_stop; /* comes back as `stops`, on every rank */
  /* Times each launch. On a GPU that takes some memory outside the budget. */
  int profiles;
  /* For memopt_train_batch: the next step's batch, which is then uploaded
   * during this one if it is large; or NULL. */
  memopt_dataset *next;
} memopt_step;

typedef struct {
  size_t size;
  double loss;
  double label_count;
  double gradient_norm; /* before clipping */
  /* Nothing was updated: there was no label, or a gradient was not finite. */
  int skipped;
  /* Some rank has set wants_stop, so all can end after the same step. */
  int stops;
  /* The sum of the rows' lengths in a step, if the data has them. */
  int64_t tokens;
  /* In an evaluation with one cross-entropy: the labels that had the highest
   * logit, and all that were not ignored. */
  double hits;
  double scored_labels;
  /* What a training step's products would take at the peak rates of the
   * program's target. Over the step's time, it is the share of that peak. */
  double peak_seconds;
} memopt_result;

/* The files of a run's folder that transformers and PEFT have no name for. */
MEMOPT_API extern const char *const memopt_checkpoint_file;
MEMOPT_API extern const char *const memopt_metrics_file;

/* Why this thread's last call failed. */
MEMOPT_API const char *memopt_last_error(void);

/* By how much, if that call failed because the process holds more beside the
 * arena than was planned; else all zero. Plan again for a budget that is lower
 * by needed_bytes - planned_bytes, and open that program with budget_bytes. */
MEMOPT_API memopt_status memopt_last_shortfall(memopt_shortfall *shortfall);

/* Reads a program and the environment. It starts nothing, so fork may follow.
 * Without a program, `ranks` is 0. */
MEMOPT_API memopt_status memopt_get_job(const char *program, memopt_job *job);

/* Loads a program, takes its arena and fills in the weights. */
MEMOPT_API memopt_status memopt_open(const char *program,
                                     const memopt_options *options,
                                     memopt_session **session);
MEMOPT_API void memopt_close(memopt_session *session);
MEMOPT_API memopt_status memopt_get_info(memopt_session *session,
                                         memopt_info *info);

/* Removes and returns the oldest unread warning, or NULL. The text is valid
 * until the next call on the session. */
MEMOPT_API const char *memopt_next_warning(memopt_session *session);

/* Opens a safetensors file with one tensor per input; axis 0 is rows. */
MEMOPT_API memopt_status memopt_dataset_open(const char *path,
                                             memopt_dataset **dataset);
/* The same from an array of tensors, whose data must stay as they are until the
 * dataset is closed. */
MEMOPT_API memopt_status memopt_dataset_wrap(const memopt_tensor *tensors,
                                             int64_t count,
                                             memopt_dataset **dataset);
MEMOPT_API void memopt_dataset_close(memopt_dataset *dataset);
MEMOPT_API int64_t memopt_dataset_rows(const memopt_dataset *dataset);

/* Checks that a dataset suits training and evaluation. Those calls do so too;
 * this reports a fault before any time is spent. */
MEMOPT_API memopt_status memopt_check_dataset(memopt_session *session,
                                              memopt_dataset *dataset);

/* Trains on the batch that the seed and the number of steps done select. With
 * --no-clip, it fails if a gradient is not finite after others were applied. */
MEMOPT_API memopt_status memopt_train_step(memopt_session *session,
                                           memopt_dataset *dataset,
                                           const memopt_step *step,
                                           memopt_result *result);

/* The same on all of a dataset's rows, which must be a batch or fewer. */
MEMOPT_API memopt_status memopt_train_batch(memopt_session *session,
                                            memopt_dataset *batch,
                                            const memopt_step *step,
                                            memopt_result *result);

/* The order in which memopt_train_step takes `count` rows in an epoch. */
MEMOPT_API memopt_status memopt_shuffle_rows(uint64_t seed, int64_t epoch,
                                             int64_t count, int64_t *order);

/* Sets "adam_beta1", "adam_beta2", "adam_epsilon" or "max_grad_norm", where 0
 * means no clipping. They start at 0.9, 0.999, 1e-8 and 1, and a checkpoint
 * restores them. */
MEMOPT_API memopt_status memopt_set_hyperparameter(memopt_session *session,
                                                   const char *name,
                                                   double value);

/* The mean of the steps that were profiled, as JSON. The text is valid until
 * the next call on the session. */
MEMOPT_API memopt_status memopt_get_profile(memopt_session *session,
                                            const char **profile);

/* The loss over every row, without dropout. */
MEMOPT_API memopt_status memopt_evaluate(memopt_session *session,
                                         memopt_dataset *dataset,
                                         memopt_result *result);

/* Gives every rank the bytes of rank 0. All must call it, with one size. */
MEMOPT_API memopt_status memopt_broadcast(memopt_session *session, void *data,
                                          int64_t size);

/* Writes the model's outputs for every row to a safetensors file. */
MEMOPT_API memopt_status memopt_predict(memopt_session *session,
                                        memopt_dataset *dataset,
                                        const char *path);

/* Each of these files is replaced only once it is complete. */
MEMOPT_API memopt_status memopt_save_weights(memopt_session *session,
                                             const char *path);
/* Writes the two files that PEFT loads into a folder. */
MEMOPT_API memopt_status memopt_save_adapter(memopt_session *session,
                                             const char *folder);
MEMOPT_API memopt_status memopt_save_checkpoint(memopt_session *session,
                                                const char *path);

/* Restores weights, optimizer state, the seed and the number of steps done. A
 * file that is damaged or from another model changes nothing. */
MEMOPT_API memopt_status memopt_load_checkpoint(memopt_session *session,
                                                const char *path);

/* Adds the adapter that the options name to their weights, and writes a plain
 * transformers checkpoint into a folder; for "-", only its tensors, to the pipe
 * on standard output. This needs no session and no GPU. It fails if a weight
 * would have to be made up. */
MEMOPT_API memopt_status memopt_merge_adapter(const char *program,
                                              const memopt_options *options,
                                              const char *folder);

/* Measures the first visible GPU, for a few seconds, and gives its target
 * profile as JSON. Call it before any session is open. The text is valid until
 * this thread's next such call. */
MEMOPT_API memopt_status memopt_probe(const char **profile);
/* The same within a budget in bytes, which is 0 for none. */
MEMOPT_API memopt_status memopt_probe_within(int64_t budget,
                                             const char **profile);

/* JSON with the "driver" and the visible "cards", in CUDA's order. A card has
 * "name", "architecture", "memory_bytes", "has_desktop", and "free_bytes" or
 * the "problem" that keeps it from use. A "problem" beside "cards" says why a
 * card that is there is not among them. It leaves no context, but starts the
 * driver, which a child of a later fork then cannot use. The text is valid
 * until this thread's next such call. */
MEMOPT_API memopt_status memopt_list_cards(const char **json);

/* Loads NVIDIA's libraries, and gives a JSON list of their "name", with
 * "version" and "path" or a "problem". The text is valid as above. */
MEMOPT_API memopt_status memopt_list_libraries(const char **json);

/* What memopt-compile takes as MEMOPT_HOST_BYTES and MEMOPT_CALLER_BYTES, to
 * plan a program that this process will open. */
MEMOPT_API memopt_status memopt_get_host(memopt_host *host);

/* The program's entries, with their inputs and outputs, and its variables, as
 * JSON. The text is valid until the next call on the session. */
MEMOPT_API memopt_status memopt_describe(memopt_session *session,
                                         const char **json);
/* The same for a program's file, which takes no device. The text is valid until
 * the thread's next call. */
MEMOPT_API memopt_status memopt_describe_program(const char *program,
                                                 const char **json);

/* Copies this rank's part of an input to the device. Entries share their
 * memory, so bind all of an entry's inputs before each run. Indices are not
 * checked: one that is out of range gives NaN. */
MEMOPT_API memopt_status memopt_bind(memopt_session *session, const char *entry,
                                     const memopt_tensor *input);
/* For "train", first write the variables of the control block that it reads. */
MEMOPT_API memopt_status memopt_run(memopt_session *session, const char *entry);
/* Fills the tensor's data, in its type, before the next call that binds or
 * runs. */
MEMOPT_API memopt_status memopt_read_output(memopt_session *session,
                                            const char *entry,
                                            const memopt_tensor *output);
/* Every rank must read, and rank 0 gets the values. */
MEMOPT_API memopt_status memopt_read_variable(memopt_session *session,
                                              const memopt_tensor *variable);
MEMOPT_API memopt_status memopt_write_variable(memopt_session *session,
                                               const memopt_tensor *variable);

/* NOLINTEND(readability-identifier-naming, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
