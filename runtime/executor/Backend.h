#ifndef MEMOPT_EXECUTOR_BACKEND_H
#define MEMOPT_EXECUTOR_BACKEND_H

#include "format/Program.h"
#include "ranks/Peers.h"

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace memopt {

class HostArena;

/// A position in a back end's memory, which the host must not dereference.
using Address = std::byte *;

struct MemoryUse {
  int64_t bytes = 0;
  bool estimated = false;
};

/// Carries the next training batch to a device that is still busy.
class BatchChannel {
public:
  virtual ~BatchChannel() = default;

  /// Host memory for all the inputs, or none. Waits until the last batch has
  /// left it.
  virtual std::span<std::byte> takeRoom() = 0;
  /// Follows the filling of the room.
  virtual void send() = 0;
  /// Writes a range of what was sent, in order with the back end's other calls.
  virtual void deliver(Address to, int64_t offset, int64_t size) = 0;
};

/// Runs a program's entries on one device. Calls take effect in order.
class Backend {
public:
  Backend(const Program &program, Peers &peers)
      : program(program), others(peers) {}
  virtual ~Backend() = default;

  Peers &peers() const { return others; }
  virtual std::string name() const = 0;
  virtual MemoryUse memoryUse() = 0;
  /// Of what it runs in a slower way than was planned.
  virtual std::vector<std::string> listWarnings() const { return {}; }

  virtual Address addressOf(const Variable &variable) = 0;
  virtual Address addressOf(const Entry &entry, int32_t buffer) = 0;

  /// `data` may be reused as soon as this returns.
  virtual void write(Address to, std::span<const std::byte> data) = 0;
  /// Waits for all earlier work.
  virtual void read(Address from, std::span<std::byte> data) = 0;
  virtual void fill(Address to, int64_t size, std::byte value) = 0;

  /// Null where it would gain nothing over `write`.
  virtual BatchChannel *batchChannel() { return nullptr; }

  /// For an entry with no streamed output.
  virtual void run(const Entry &entry, const Usage &usage) = 0;
  virtual void runStep(const Entry &entry, const Step &step) = 0;
  /// Runs all of an entry's steps, and gives the seconds that each took.
  virtual std::vector<double> runTimed(const Entry &entry,
                                       std::span<const Step> steps) = 0;

  /// A variable's bytes, once all earlier work has ended, if the host can touch
  /// them; else nothing.
  virtual std::span<std::byte> reach(const Variable &variable) = 0;
  virtual const HostArena &hostArena() const = 0;

  /// The address of a view's first element; null for the index sequence.
  Address addressOf(const Entry &entry, const View &view, int64_t turn = 0) {
    if (view.buffer == kSequence)
      return nullptr;
    return addressOf(entry, view.buffer) +
           (view.offset + shiftOf(view, turn, others.rank())) *
               sizeOf(view.dtype);
  }

  const Program &program;

private:
  Peers &others;
};

/// The program and the peers must outlive a back end.
std::unique_ptr<Backend> createCpuBackend(const Program &program, Peers &peers);

/// With `separateBuffers`, each buffer has an allocation of its own.
std::unique_ptr<Backend> createCudaBackend(const Program &program, Peers &peers,
                                           bool separateBuffers);

/// Measures the first visible GPU, and gives its target profile as JSON. It
/// takes no more than `budget`, unless that is 0.
std::string probeGpu(int64_t budget);

} // namespace memopt

#endif
