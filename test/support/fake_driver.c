// Stands in for NVIDIA's driver and libraries. It counts memory as they do, and
// runs no kernel. Its cuDNN has no engine. Variables describe the machine:
//
//   FAKE_CARDS     "name:architecture:MiB:free MiB:has a display", with commas
//                  between, in CUDA's order; by default, four H100s
//   FAKE_INIT      the status of cuInit
//   FAKE_CUDA      the driver's version of CUDA, and FAKE_CUDNN_CUDA cuDNN's
//   FAKE_NCCL      NCCL's version
//   FAKE_CONTEXT   the MiB of a context without its stack
//   FAKE_STACK     the MiB of that stack, until it is trimmed
//   FAKE_FURTHER   the MiB by which each further card's context is larger
//   FAKE_NVML      "absent"; "mig"; "wsl", with no figure for a process; or
//                  "container", which shares the card and has other process ids
//   FAKE_BUSY      the percentage of the time in which others use the card
//   FAKE_LOG       a file that gets "process MiB" whenever a process takes more
//   FAKE_REFUSALS  so many processes print the card that they ask for, and are
//                  refused once all have, since a launcher would kill the rest

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kMiB = 1 << 20, kPage = 2 * kMiB };
enum { kNoMemory = 2, kUnavailable = 46, kNoEngine = 3000 };

typedef struct {
  char name[64];
  int architecture, hasDisplay;
  size_t total, free;
} Card;

static size_t held;
static int current, contexts, hasStack;

static long readNumber(const char *name, long absent) {
  return getenv(name) ? atol(getenv(name)) : absent;
}

static int nvmlIs(const char *kind) {
  return getenv("FAKE_NVML") && strcmp(getenv("FAKE_NVML"), kind) == 0;
}

/// Its name is empty if there is none.
static Card findCard(long index) {
  Card card = {0};
  const char *text = getenv("FAKE_CARDS");
  if (!text)
    text = index < 4 ? "NVIDIA H100 80GB HBM3:90:81079:81079:0" : "";
  else
    for (; index > 0; --index)
      text = strchr(text, ',') ? strchr(text, ',') + 1 : "";
  sscanf(text, "%63[^:]:%d:%zu:%zu:%d", card.name, &card.architecture,
         &card.total, &card.free, &card.hasDisplay);
  card.total *= kMiB;
  card.free *= kMiB;
  return card;
}

static int countCards(void) {
  int count = 0;
  while (findCard(count).name[0])
    ++count;
  return count;
}

static int take(size_t bytes) {
  if (held + bytes > findCard(current).free)
    return kNoMemory;
  held += bytes;
  if (getenv("FAKE_LOG")) {
    const int log =
        open(getenv("FAKE_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    dprintf(log, "%d %zu\n", getpid(), held / kMiB);
    close(log);
  }
  return 0;
}

#define GIVES(name, type, value, ...)                                          \
  int name(type *answer, ##__VA_ARGS__) { return *answer = (value), 0; }
#define RETURNS(name, value)                                                   \
  long name(void) { return (long)(value); }
#define SUCCEEDS(name) RETURNS(name, 0)

// clang-format off
RETURNS(cuInit, readNumber("FAKE_INIT", 0))
GIVES(cuDriverGetVersion, int, readNumber("FAKE_CUDA", 13000))
GIVES(cuDeviceGetCount, int, countCards())
GIVES(cuDeviceGet, int, ordinal, int ordinal)
GIVES(cuDeviceTotalMem_v2, size_t, findCard(device).total, int device)
GIVES(cuCtxGetLimit, size_t, 0)
GIVES(cuFuncGetAttribute, int, 0)
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphUpload)
SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuLaunchHostFunc) SUCCEEDS(cuMemcpyAsync) SUCCEEDS(cuMemsetD32Async)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuMemHostGetDevicePointer_v2) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamEndCapture) SUCCEEDS(cuStreamGetCaptureInfo_v3)
SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamUpdateCaptureDependencies_v2) SUCCEEDS(cuStreamWaitEvent)
GIVES(cuModuleLoadData, void *, &held)
RETURNS(cuGraphLaunch, (usleep(1000), 0))

RETURNS(nvmlInit_v2, nvmlIs("absent"))
SUCCEEDS(nvmlShutdown)
GIVES(nvmlDeviceGetCount_v2, int, countCards())

GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cudaGetDevice, int, 0)
SUCCEEDS(cudaGetDeviceProperties)
SUCCEEDS(ncclGetUniqueId) SUCCEEDS(ncclCommInitRank) SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclAllGather) SUCCEEDS(ncclAllReduce) SUCCEEDS(ncclReduceScatter)
SUCCEEDS(ncclGroupStart) SUCCEEDS(ncclGroupEnd) SUCCEEDS(cuCtxGetCurrent)
GIVES(ncclGetVersion, int, readNumber("FAKE_NCCL", 22809))

RETURNS(cublasLtGetVersion, 130100)
SUCCEEDS(cublasLtCreate) SUCCEEDS(cublasLtDestroy) SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescCreate) SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatmulPreferenceCreate) SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulAlgoConfigGetAttribute)

RETURNS(cudnnGetVersion, 91900)
RETURNS(cudnnGetCudartVersion, readNumber("FAKE_CUDNN_CUDA", 13000))
SUCCEEDS(cudnnCreate) SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnGetLastErrorString) SUCCEEDS(cudnnBackendDestroyDescriptor)
RETURNS(cudnnBackendCreateDescriptor, kNoEngine)
RETURNS(cudnnGetErrorString, "this cuDNN has no engine")
    // clang-format on

    int cuGetErrorString(int error, const char **reason) {
  *reason = "this driver is a fake";
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { kProcessors = 16, kThreads = 39, kMajor = 75, kMinor, kShared = 97 };
  const int architecture = findCard(device).architecture;
  *value = attribute == kMajor        ? architecture / 10
           : attribute == kMinor      ? architecture % 10
           : attribute == kProcessors ? 64
           : attribute == kThreads    ? 2048
           : attribute == kShared     ? 227 * 1024
                                      : 0;
  return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "%s", findCard(device).name);
  return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
  memset(uuid, 0xA0 + device, 16);
  return 0;
}

static size_t measureContext(void) {
  return (readNumber("FAKE_CONTEXT", 200) +
          current * readNumber("FAKE_FURTHER", 0)) *
         kMiB;
}

static size_t measureStack(void) {
  return readNumber("FAKE_STACK", 128) * kMiB;
}

static int refuse(int device, long processes) {
  dprintf(STDERR_FILENO, "process %d takes card %d\n", getpid(), device);
  const int asked = open("asked", O_WRONLY | O_CREAT | O_APPEND, 0600);
  dprintf(asked, ".");
  for (int tries = 0; tries < 200 && lseek(asked, 0, SEEK_END) < processes;
       ++tries)
    usleep(50000);
  return kUnavailable;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  if (readNumber("FAKE_REFUSALS", 0))
    return refuse(device, readNumber("FAKE_REFUSALS", 0));
  current = device;
  if (contexts == 0 && take(measureContext() + measureStack()))
    return kNoMemory;
  hasStack |= contexts++ == 0;
  *context = &contexts;
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  if (--contexts == 0)
    held = 0;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *isActive) {
  *isActive = contexts > 0;
  return 0;
}

int cuCtxSetLimit(int limit, size_t bytes) {
  held -= hasStack * measureStack();
  hasStack = 0;
  return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *free = findCard(current).free - held;
  *total = findCard(current).total;
  return 0;
}

/// A page before the memory has its size.
int cuMemAlloc_v2(char **memory, size_t size) {
  size = (size + kPage - 1) / kPage * kPage;
  if (take(size))
    return kNoMemory;
  size_t *start = mmap(NULL, kPage + size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *start = size;
  *memory = (char *)start + kPage;
  return 0;
}

int cuMemFree_v2(char *memory) {
  const size_t size = *(size_t *)(memory - kPage);
  held -= size;
  return munmap(memory - kPage, kPage + size);
}

int cuMemAllocHost_v2(void **memory, size_t size) {
  *memory = calloc(size, 1);
  return 0;
}

int cuMemFreeHost(void *memory) { return free(memory), 0; }

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size) {
  return memcpy(to, from, size), 0;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) {
  return memcpy(to, from, size), 0;
}

int cuMemsetD8Async(void *to, unsigned char value, size_t size) {
  return memset(to, value, size), 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a,
                                   void *b, void *c, void *d, void *preference,
                                   int wanted, void *best, int *found) {
  *found = 1;
  return 0;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "580.0.1");
  return 0;
}

/// A handle is one more than CUDA's number.
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  unsigned byte = 0;
  int length = 0;
  sscanf(uuid + 4, "%*8x-%*4x-%*4x-%*4x-%*10x%2x%n", &byte, &length);
  *handle = byte - 0xA0 + 1;
  return length != 36 || strncmp(uuid, nvmlIs("mig") ? "MIG-" : "GPU-", 4) != 0;
}

int nvmlDeviceGetMemoryInfo(long handle, size_t memory[3]) {
  const Card card = findCard(handle - 1);
  memory[0] = card.total;
  memory[1] = card.free - (handle - 1 == current) * held;
  memory[2] = memory[0] - memory[1];
  return 0;
}

int nvmlDeviceGetDisplayActive(long handle, int *isActive) {
  *isActive = findCard(handle - 1).hasDisplay;
  return 0;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *percent) {
  *percent = readNumber("FAKE_BUSY", 0);
  return 0;
}

typedef struct {
  unsigned id;
  size_t bytes;
  unsigned instances[2];
} Process;

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count,
                                            Process *all) {
  const unsigned foreign = 1U << 30;
  *count = 0;
  if (nvmlIs("container"))
    all[(*count)++] = (Process){foreign, (size_t)1000 * kMiB};
  if (held > 0)
    all[(*count)++] = (Process){nvmlIs("container") ? foreign + 1 : getpid(),
                                nvmlIs("wsl") ? (size_t)-1 : held};
  return 0;
}
