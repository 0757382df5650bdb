// Open MPI is opened on demand, so that only its users need it. If a rank ends,
// mpirun names it and ends the others.

#include "ranks/Peers.h"

#include "base/Error.h"

#ifdef MEMOPT_WITH_MPI

#include <climits>
#include <cstdlib>
#include <dlfcn.h>
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#define MEMOPT_MPI(function, ...)                                              \
  check(find<decltype(&(function))>(#function)(__VA_ARGS__), #function)

namespace memopt {
namespace {

void *openLibrary() {
  // Its plug-ins look for its symbols.
  static void *const library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
  return library;
}

/// Open MPI's handles are the addresses of its symbols, as functions are.
template <typename Pointer>
Pointer find(const char *name) {
  void *symbol = dlsym(openLibrary(), name);
  if (!symbol)
    fail("libmpi.so.40 lacks ", name);
  return reinterpret_cast<Pointer>(symbol);
}

void check(int status, const char *call) {
  if (status != MPI_SUCCESS)
    fail(call, " failed with status ", status);
}

int countOf(Peers::ConstBytes bytes, int64_t width = 1) {
  if (std::ssize(bytes) / width > INT_MAX)
    fail("MPI cannot send ", describeBytes(std::ssize(bytes)), " at once");
  return static_cast<int>(std::ssize(bytes) / width);
}

class MpiPeers final : public Peers {
public:
  explicit MpiPeers(const Placement &placement) : Peers(placement) {
    int isStarted = 0;
    MEMOPT_MPI(MPI_Initialized, &isStarted);
    if (isStarted)
      return;
    int provided = 0;
    MEMOPT_MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED,
               &provided);
    // Finalizing waits for all ranks, which one that has failed must not.
    on_exit(
        [](int status, void *finalize) {
          if (status == 0)
            reinterpret_cast<decltype(&MPI_Finalize)>(finalize)();
        },
        find<void *>("MPI_Finalize"));
  }

  std::string_view linkName() const override { return "MPI"; }

  std::vector<std::byte> gather(ConstBytes part) override {
    std::vector<std::byte> whole(rank() == 0 ? count() * part.size() : 0);
    MEMOPT_MPI(MPI_Gather, part.data(), countOf(part), byte, whole.data(),
               countOf(part), byte, 0, world);
    return whole;
  }

  void broadcast(Bytes bytes) override {
    MEMOPT_MPI(MPI_Bcast, bytes.data(), countOf(bytes), byte, 0, world);
  }

  void allGather(ConstBytes part, Bytes whole) override {
    MEMOPT_MPI(MPI_Allgather, part.data(), countOf(part), byte, whole.data(),
               countOf(part), byte, world);
  }

  void sum(ConstBytes terms, Bytes sums, DType dtype) override {
    auto *const type = find<MPI_Datatype>(
        dtype == DType::F32 ? "ompi_mpi_float" : "ompi_mpi_int64_t");
    const int length = countOf(sums, sizeOf(dtype));
    if (sums.size() == terms.size())
      MEMOPT_MPI(MPI_Allreduce, terms.data(), sums.data(), length, type, add,
                 world);
    else
      MEMOPT_MPI(MPI_Reduce_scatter_block, terms.data(), sums.data(), length,
                 type, add, world);
  }

private:
  MPI_Comm world = find<MPI_Comm>("ompi_mpi_comm_world");
  MPI_Datatype byte = find<MPI_Datatype>("ompi_mpi_byte");
  MPI_Op add = find<MPI_Op>("ompi_mpi_op_sum");
};

} // namespace

std::unique_ptr<Peers> connectMpi(const Placement &placement) {
  return openLibrary() ? std::make_unique<MpiPeers>(placement) : nullptr;
}

} // namespace memopt

#else

std::unique_ptr<memopt::Peers>
memopt::connectMpi(const Placement & /*placement*/) {
  return nullptr;
}

#endif
