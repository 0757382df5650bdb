#include "cuda/BatchPipe.h"
#include "cuda/Branches.h"
#include "cuda/HostLink.h"
#include "cuda/Kernel.h"
#include "cuda/OverBudget.h"
#include "cuda/TimedRecording.h"

#include "base/Error.h"
#include "format/Packing.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

namespace memopt::cuda {
namespace {

int64_t measureBatch(const Program &program) {
  int64_t bytes = 0;
  for (const auto &entry : program.entries)
    for (const auto &port : entry->inputs)
      bytes += entry->name == entries::kTrain ? bytesOf(*port->view) : 0;
  return bytes;
}

/// What CUDA and the loading of weights take that Linux cannot take back. A
/// program without a host's arena has no way to need less.
HostArena::Company estimateCompany(const Program &program) {
  return {.bytes = program.host_bytes > 0 ? 768 * kMiB : 0};
}

class CudaBackend final : public Backend {
public:
  CudaBackend(const Program &program, Peers &peers, bool separateBuffers)
      : Backend(program, peers), separateBuffers(separateBuffers),
        host(program, peers, estimateCompany(program)), device(peers),
        link(device.share<HostLink>()),
        generated(createGeneratedKernels(device, program)) {
    host.populate();
    link.open(host, program);
    findHiddenOperands();
    // Libraries take memory when they first load a kernel, so that comes before
    // the arena, while a shortfall can still be reported within the budget.
    prepareKernels();
    if (separateBuffers) {
      allocateSeparately();
      return;
    }
    const int64_t size = checkedSum(program.arena_bytes, program.inbox_bytes);
    checkRoomFor(roundToPages(size));
    arena = device.allocate(size);
    if (const int64_t batch = measureBatch(program); batch >= kLargeBatchBytes)
      pipe.emplace(device, batch,
                   batch <= program.inbox_bytes ? arena + program.arena_bytes
                                                : nullptr);
    rehearse();
    // Only training and decoding are worth a graph's memory.
    for (const auto &entry : program.entries) {
      const bool replays =
          entries::kindOf(entry->name) == entries::kTrain && !program.direct;
      const bool packs = packing::packs(*entry);
      if (!replays || packs)
        loadCode(*entry);
      if (replays)
        for (const int64_t slots :
             packs ? program.packing->recorded : Dimensions{0})
          record(*entry, slots);
      if (entry->name == entries::kDecode)
        record(*entry, 0);
    }
    device.synchronize();
    checkRoomFor(0);
  }

  /// A collective may still wait for a rank that is gone, and releasing any
  /// library would wait for that. NCCL gives it up once no graph holds it.
  ~CudaBackend() override {
    timed.clear();
    training.clear();
    std::erase_if(libraries, [](const auto &library) {
      return library.second->waitsForPeers();
    });
  }

  std::string name() const override {
    return concat("cuda (", device.gpu().name,
                  device.isShared() ? ", which ranks share)" : ")");
  }
  MemoryUse memoryUse() override { return active().memoryUse(); }
  std::vector<std::string> listWarnings() const override {
    std::vector<std::string> warnings = link.listWarnings();
    if (libraryFailure)
      warnings.push_back("memopt's own kernels run attention, which may be "
                         "slower than planned, since " +
                         *libraryFailure);
    return warnings;
  }

  Address addressOf(const Variable &variable) override {
    if (variable.on_host)
      return host.bytes().data() + variable.offset;
    return separateBuffers ? separate.at(&variable) : arena + variable.offset;
  }
  Address addressOf(const Entry &entry, int32_t index) override {
    const format::BufferT &buffer = *entry.buffers[index];
    if (buffer.variable >= 0)
      return addressOf(*program.variables[buffer.variable]);
    if (buffer.on_host)
      return host.bytes().data() + buffer.offset;
    return separateBuffers ? separate.at(&buffer) : arena + buffer.offset;
  }
  std::span<std::byte> reach(const Variable &variable) override {
    if (!variable.on_host)
      return {};
    active().synchronize();
    return host.bytes().subspan(variable.offset, bytesOf(variable));
  }
  const HostArena &hostArena() const override { return host; }

  void write(Address to, std::span<const std::byte> data) override {
    active().write(to, data);
  }
  void read(Address from, std::span<std::byte> data) override {
    active().read(from, data);
  }
  void fill(Address to, int64_t size, std::byte value) override {
    active().fill(to, size, value);
  }

  BatchChannel *batchChannel() override { return pipe ? &*pipe : nullptr; }

  void run(const Entry &entry, const Usage &usage) override {
    device.activate();
    if (separateBuffers)
      for (const Step &step : stepsOf(entry, usage))
        runStep(entry, step);
    else if (const Recording *recording = findRecording(entry, usage))
      recording->replay();
    else
      enqueue(entry, usage);
  }

  std::vector<double> runTimed(const Entry &entry,
                               std::span<const Step> steps) override {
    // Its steps differ from batch to batch.
    if (packing::packs(entry))
      timed.erase(&entry);
    const auto enqueueOne = [&](const Step &step) { enqueue(entry, step); };
    return timed.try_emplace(&entry, active(), steps, enqueueOne)
        .first->second.replay();
  }

  void runStep(const Entry &entry, const Step &step) override {
    try {
      device.activate();
      enqueue(entry, step);
      device.synchronize();
    } catch (const Error &error) {
      fail("a launch of ", entry.name, " (", step.launch->kernel, " ",
           step.launch->label, "): ", error.what());
    }
  }

private:
  Device &active() {
    device.activate();
    return device;
  }

  void findHiddenOperands() {
    for (const auto &entry : program.entries) {
      for (const Launch *launch : launchesOf(*entry)) {
        if (isCopy(launch->kernel) || launch->kernel == kAwait)
          continue;
        for (const View *view : viewsOf(*launch)) {
          if (view->buffer == kSequence ||
              !entry->buffers[view->buffer]->on_host ||
              link.isVisible(addressOf(*entry, view->buffer)))
            continue;
          require(canRunOnHost(*launch, *view), "the program is corrupt: '",
                  launch->kernel, "' has an operand on the host");
          runningOnHost.insert(launch);
        }
      }
    }
    if (!runningOnHost.empty())
      hostKernels = createHostKernels(device);
  }

  KernelProvider &providerOf(const Launch &launch) {
    using Factory = std::unique_ptr<KernelProvider> (*)(Device &);
    static const std::map<std::string_view, Factory> factories = {
#define MEMOPT_FAMILY(name) {#name, name::createProvider},
#include "LibraryFamilies.inc"
    };
    if (runningOnHost.contains(&launch))
      return *hostKernels;
    if (!launch.dispatches.empty() && (!hasSpare(launch) || libraryFailure))
      return *generated;
    const std::string_view family =
        memopt::kernels::contractOf(launch.kernel).family;
    for (const auto &[name, provider] : libraries)
      if (name == family)
        return *provider;
    require(factories.contains(family),
            "the program is corrupt: it has no GPU code for '", launch.kernel,
            "'");
    return *libraries.emplace_back(family, factories.at(family)(device)).second;
  }

  bool hasSpare(const Launch &launch) const {
    return !launch.dispatches.empty() &&
           program.modules[launch.dispatches[0]->module_index]->spare;
  }

  /// If a library cannot run one launch, the spare kernels take all that have
  /// them, since a gradient must draw the dropout masks of its forward pass.
  void prepareKernels() {
    for (const auto &entry : program.entries) {
      for (const Launch *launch : launchesOf(*entry)) {
        try {
          if (launch->kernel != kEmit)
            kernels[launch] = providerOf(*launch).prepare(*launch);
        } catch (const std::runtime_error &error) {
          // cudnn-frontend throws errors of its own.
          if (!hasSpare(*launch) || libraryFailure)
            throw;
          libraryFailure = error.what();
          return prepareKernels();
        }
      }
    }
  }

  /// One micro-batch with this many slots in use; all of the entry for 0.
  Usage useSlots(int64_t slots) const {
    return slots > 0 ? Usage{program.packing->slots, {{slots, slots}}}
                     : Usage();
  }

  /// Capturing a launch makes its library load the code, which takes memory. A
  /// library may have other code for each number of slots.
  void loadCode(const Entry &entry) {
    const int64_t most = packing::packs(entry) ? program.packing->slots : 0;
    std::map<std::string, const Launch *> bySignature;
    for (const Launch *launch : launchesOf(entry))
      if (launch->slots > 0 && launch->dispatches.empty() &&
          !isCopy(launch->kernel))
        bySignature.try_emplace(signatureOf(*launch), launch);
    std::set<const Launch *> shortened;
    for (const auto &[signature, launch] : bySignature)
      shortened.insert(launch);
    // NOLINTNEXTLINE(bugprone-unused-raii)
    Recording(device, [&] {
      std::set<const Launch *> loaded;
      for (const Step &step : stepsOf(entry, useSlots(most)))
        if (step.launch->kernel != kEmit && loaded.insert(step.launch).second)
          enqueue(entry, step);
      for (int64_t slots = packing::roundSlots(1); slots < most;
           slots = packing::roundSlots(slots + 1))
        for (const Step &step : stepsOf(entry, useSlots(slots)))
          if (shortened.contains(step.launch) && step.used < step.launch->slots)
            enqueue(entry, step);
    });
  }

  void record(const Entry &entry, int64_t slots) {
    // On sm_100 and sm_110, a product of cuBLAS 13.1 can be wrong beside
    // another.
    const int major = device.gpu().architecture / 10;
    const bool hasBranches = program.branches && major != 10 && major != 11 &&
                             entry.name != entries::kDecode;
    const auto enqueueAll = [&] {
      hasBranches ? enqueueSideBySide(entry, useSlots(slots))
                  : enqueue(entry, useSlots(slots));
    };
    const int64_t before = link.countRecordedPieces();
    const auto recording =
        training[&entry].try_emplace(slots, device, enqueueAll).first;
    // A step that stages so much takes far longer than its launches do.
    if (link.takeRoomFor(link.countRecordedPieces() - before))
      recording->second.upload();
    else
      training[&entry].erase(recording);
  }

  const Recording *findRecording(const Entry &entry, const Usage &usage) {
    if (packing::packs(entry) && usage.counts.size() != 1)
      return nullptr;
    const std::map<int64_t, Recording> &bySlots = training[&entry];
    const auto found =
        bySlots.lower_bound(usage.counts.empty() ? 0 : usage.counts[0].tokens);
    return found == bySlots.end() ? nullptr : &found->second;
  }

  /// The arena holds nothing yet, so these runs spoil nothing.
  void rehearse() {
    std::set<std::string> rehearsed;
    for (const auto &entry : program.entries)
      for (Launch *launch : launchesOf(*entry))
        if (launch->kernel != kEmit && providerOf(*launch).needsRehearsal() &&
            rehearsed.insert(signatureOf(*launch)).second)
          runStep(*entry, {launch, 0, launch->slots});
  }

  /// The ranks run one program, so all learn of the neediest.
  std::array<int64_t, 2> findLargest(std::array<int64_t, 2> own) {
    std::vector<decltype(own)> all(peers().count());
    peers().allGather(std::as_bytes(std::span(own)),
                      std::as_writable_bytes(std::span(all)));
    for (const auto &other : all)
      own = {std::max(own[0], other[0]), std::max(own[1], other[1])};
    return own;
  }

  void checkRoomFor(int64_t bytes) {
    const MemoryUse use = device.memoryUse();
    const int64_t available = use.bytes + device.freeBytes();
    const auto [needed, startup] =
        findLargest({use.bytes + bytes, device.startupBytes()});
    const int64_t highest = std::max(needed, startup);
    const int64_t budget = program.budget_bytes;
    // A plan for a budget that the card lacks would not fit either.
    if (use.bytes + bytes > available && (budget == 0 || budget > available))
      throw DoesNotFit(concat("the program needs ", describeBytes(needed),
                              " and ", device.gpu().name, " has ",
                              describeBytes(available), " free for it",
                              "\nnote: end the card's other processes, or run "
                              "memopt-compile again with --budget=",
                              (available - kPageBytes) >> 20, "MiB"));
    if (budget == 0 || highest <= budget)
      return;
    throw OverBudget(
        concat("on ", device.gpu().name, " the program needs ",
               describeBytes(highest), ", above its budget of ",
               describeBytes(budget), "; the target '", program.target,
               "' planned ", describeBytes(program.peak_bytes),
               use.estimated ? "\nnote: the driver has no figure for this "
                               "process, so that is the growth of the card's "
                               "use, with what others took meanwhile"
                             : "",
               startup > budget
                   ? concat("\nnote: starting CUDA takes ",
                            describeBytes(startup), ", in any plan")
                   : concat("\nnote: compile it on this machine without "
                            "--target, or raise runtime_bytes by ",
                            describeBytes(needed - program.peak_bytes),
                            " in the profile from memopt-run --probe")),
        {sizeof(memopt_shortfall), highest, budget, program.peak_bytes,
         startup});
  }

  /// The driver packs small allocations at multiples of 512 bytes, where an
  /// overrun would land in a valid neighbour. This leaves a gap after the end.
  Address allocateWithGap(int64_t size) {
    const int64_t lead =
        (size - 1) % (2 * kAlignment) < kAlignment ? 0 : kAlignment;
    return device.allocate(lead + size) + lead;
  }

  void allocateSeparately() {
    for (const auto &variable : program.variables)
      if (!variable->on_host)
        separate[variable.get()] = allocateWithGap(bytesOf(*variable));
    for (const auto &entry : program.entries)
      for (const auto &buffer : entry->buffers) {
        if (buffer->variable >= 0 || buffer->on_host)
          continue;
        separate[buffer.get()] = allocateWithGap(buffer->size);
        fill(separate[buffer.get()], buffer->size, std::byte{0xFF});
      }
  }

  /// In place of an address, the index sequence has its shift.
  void enqueue(const Entry &entry, const Step &step) {
    std::vector<Address> addresses;
    for (const View *view : viewsOf(*step.launch))
      addresses.push_back(view->buffer == kSequence
                              ? std::bit_cast<Address>(
                                    shiftOf(*view, step.turn, peers().rank()))
                              : Backend::addressOf(entry, *view, step.turn));
    kernels.at(step.launch)(addresses, step.used);
  }

  void enqueue(const Entry &entry, const Usage &usage) {
    for (const Step &step : stepsOf(entry, usage))
      if (step.launch->kernel != kEmit)
        enqueue(entry, step);
  }

  std::vector<Lanes::Access> listAccesses(const Entry &entry,
                                          const Step &step) {
    const Launch &launch = *step.launch;
    if (needsAwait(launch.kernel) || launch.kernel == kAwait)
      return {Lanes::kEverything};
    const KernelProvider &provider = providerOf(launch);
    std::vector<Lanes::Access> accesses;
    const auto add = [&](const View &view, bool writes) {
      if (view.buffer == kSequence)
        return;
      const auto begin =
          std::bit_cast<uintptr_t>(Backend::addressOf(entry, view, step.turn));
      accesses.push_back(
          {begin, begin + extentOf(view) * sizeOf(view.dtype), writes});
    };
    for (const auto &input : launch.inputs)
      add(*input, false);
    for (const auto &output : launch.outputs)
      add(*output, true);
    if (launch.workspace && provider.usesWorkspace(launch))
      add(*launch.workspace, true);
    if (const auto state = std::bit_cast<uintptr_t>(provider.sharedState()))
      accesses.push_back({state, state + 1, true});
    return accesses;
  }

  /// Small kernels then fill what large ones leave idle.
  void enqueueSideBySide(const Entry &entry, const Usage &usage) {
    Branches branches(device.stream());
    for (const Step &step : stepsOf(entry, usage))
      if (step.launch->kernel != kEmit)
        branches.add(listAccesses(entry, step), [&] { enqueue(entry, step); });
    branches.join();
  }

  bool separateBuffers;
  HostArena host;
  Device device;
  HostLink &link;
  std::unique_ptr<KernelProvider> generated;
  std::set<const Launch *> runningOnHost;
  std::unique_ptr<KernelProvider> hostKernels;
  std::vector<std::pair<std::string_view, std::unique_ptr<KernelProvider>>>
      libraries;
  std::map<const Launch *, Kernel> kernels;
  /// Why the spare kernels run, if they do.
  std::optional<std::string> libraryFailure;
  /// By the slots in use, which are 0 where rows are padded.
  std::map<const Entry *, std::map<int64_t, Recording>> training;
  std::map<const Entry *, TimedRecording> timed;
  Address arena = nullptr;
  std::optional<BatchPipe> pipe;
  /// By variable or by buffer.
  std::map<const void *, Address> separate;
};

} // namespace
} // namespace memopt::cuda

std::unique_ptr<memopt::Backend>
memopt::createCudaBackend(const Program &program, Peers &peers,
                          bool separateBuffers) {
  return std::make_unique<cuda::CudaBackend>(program, peers, separateBuffers);
}
