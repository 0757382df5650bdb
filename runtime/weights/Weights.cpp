#include "weights/Weights.h"

#include "base/Checksum.h"
#include "base/Error.h"
#include "executor/HostArena.h"
#include "weights/Quantize.h"

#include <algorithm>
#include <array>
#include <future>
#include <numeric>
#include <utility>

namespace memopt {

/// A few values from all through a tensor. They are rounded to bf16, so that a
/// checkpoint's fp32 and bf16 editions agree.
static std::string sampleValues(const Values &values, int64_t count) {
  constexpr int64_t kSamples = 8;
  std::string samples;
  for (int64_t index = 0; index < std::min(count, kSamples); ++index) {
    uint16_t bits = 0;
    values.read(index * std::max<int64_t>(count / kSamples, 1), 1, &bits,
                DType::BF16);
    samples += concat(bits, " ");
  }
  return samples;
}

namespace {

/// Quantizes one weight while the one before it is uploaded, and the next is
/// looked up. One that the host can reach is encoded in its place, unless that
/// holds only a shard.
class Quantizer {
public:
  explicit Quantizer(Backend &backend) : backend(backend) {}

  void add(const Variable &variable, const Values &values) {
    const Upload earlier = wait();
    std::span place = backend.reach(variable);
    if (place.empty() || variable.share > 0) {
      const size_t size = countElements(variable.shape);
      std::vector<std::byte> &room = rooms[turn++ % rooms.size()];
      room.resize(std::max(room.size(), size));
      place = std::span(room).first(size);
      pending = {&variable, place};
    }
    running = std::async(std::launch::async, [this, &variable, values, place] {
      quantize(variable, values, place, threads);
    });
    upload(earlier);
  }

  void finish() { upload(wait()); }

private:
  using Upload = std::pair<const Variable *, std::span<std::byte>>;

  Upload wait() {
    if (running.valid())
      running.get();
    return std::exchange(pending, {});
  }

  void upload(const Upload &done) {
    const auto [variable, codes] = done;
    if (variable && variable->share > 0)
      uploadVariable(backend, *variable, viewValues(codes, variable->dtype));
    else if (variable)
      backend.write(backend.addressOf(*variable), codes);
  }

  Backend &backend;
  cpu::ThreadPool threads;
  std::array<std::vector<std::byte>, 2> rooms;
  size_t turn = 0;
  Upload pending;
  std::future<void> running;
};

/// Rank 0's fingerprint of the frozen part of the host's arena. Those that did
/// not load it give 0. All have theirs once this returns.
uint64_t agreeOnFrozenPart(Peers &peers, uint64_t own) {
  uint64_t first = own;
  peers.broadcast(std::as_writable_bytes(std::span(&first, 1)));
  peers.requireSame(concat(own == 0 ? first : own), "weights");
  return first;
}

} // namespace

uint64_t initializeVariables(Backend &backend, const Program &program,
                             WeightSource &source) {
  cpu::ThreadPool threads;
  Quantizer quantizer(backend);
  std::string samples;
  uint64_t frozen = 0;
  uint64_t frozenPart = 0;
  for (const auto &owned : program.variables) {
    const Variable &variable = *owned;
    if (backend.hostArena().isLoadedByPeer(variable))
      continue;
    Address address = backend.addressOf(variable);
    if (variable.role == Role::Constant) {
      backend.write(address, std::as_bytes(std::span(variable.data)));
    } else if (isParameter(variable) || variable.role == Role::Buffer) {
      const Values values = source.read(variable);
      const std::string sample =
          sampleValues(values, countElements(modelShapeOf(variable)));
      const bool isShared = isInFrozenPart(program, variable);
      samples += isShared ? "" : sample;
      // A sum, since the order of variables depends on the plan.
      if (variable.role == Role::Frozen)
        (isShared ? frozenPart : frozen) +=
            Checksum().add(variable.name).add(sample).value();
      if (variable.encoding == Encoding::Plain)
        uploadVariable(backend, variable, spreadValues(values, threads));
      else
        quantizer.add(variable, values);
    } else if (variable.initial != 0) {
      uploadVariable(backend, variable, constantValues(variable.initial));
    } else if (!variable.on_host && variable.role != Role::Rounded) {
      // The host's arena starts as zeros.
      backend.fill(address, bytesOf(variable), std::byte{0});
    }
  }
  quantizer.finish();
  backend.peers().requireSame(samples, "weights");
  return frozen + agreeOnFrozenPart(backend.peers(), frozenPart);
}

bool isStatistic(const Program &program, const Variable &variable) {
  if (variable.role != Role::Buffer)
    return false;
  const auto found = std::ranges::find(program.variables, &variable,
                                       &std::unique_ptr<Variable>::get);
  return findWrittenVariables(program).at(found - program.variables.begin());
}

bool isModelState(const Program &program, const Variable &variable) {
  return isParameter(variable) || isStatistic(program, variable) ||
         (variable.role == Role::Buffer && variable.saved);
}

PendingTensor exportParameter(Backend &backend, WeightSource &source,
                              const Variable &variable) {
  const bool holdsIntegers = !isParameter(variable) && !isFloat(variable.dtype);
  return {{variable.name, holdsIntegers ? variable.dtype : DType::F32,
           modelShapeOf(variable)},
          [&] {
            // The device has only a rounded copy of a frozen weight.
            const bool isRounded = isParameter(variable) &&
                                   variable.dtype != DType::F32 &&
                                   variable.encoding == Encoding::Plain;
            return isRounded ? source.read(variable)
                             : downloadVariable(backend, variable);
          },
          &variable};
}

static PendingTensor joinStack(std::vector<PendingTensor> parts) {
  const Variable &first = *parts[0].variable;
  std::ranges::sort(
      parts, {}, [](const PendingTensor &part) { return part.variable->part; });
  std::vector<int64_t> counts(parts.size());
  std::ranges::transform(parts, counts.begin(), [](const PendingTensor &part) {
    return countElements(part.header.shape);
  });
  require(std::reduce(counts.begin(), counts.end()) ==
              countElements(first.stack),
          "the program lacks a part of '", first.part_of, "'");
  return {{first.part_of, parts[0].header.dtype, first.stack}, [parts, counts] {
            std::vector<Values> pieces(parts.size());
            std::ranges::transform(
                parts, pieces.begin(),
                [](const PendingTensor &part) { return part.read(); });
            return joinValues(std::move(pieces), counts);
          }};
}

std::vector<PendingTensor>
joinParts(const std::vector<PendingTensor> &tensors) {
  std::vector<PendingTensor> wholes;
  std::map<std::string, std::vector<PendingTensor>> stacks;
  for (const PendingTensor &tensor : tensors) {
    const bool isPart = tensor.variable && !tensor.variable->part_of.empty();
    (isPart ? stacks[tensor.variable->part_of] : wholes).push_back(tensor);
  }
  for (auto &[name, parts] : stacks)
    wholes.push_back(joinStack(std::move(parts)));
  return wholes;
}

void saveTogether(Peers &peers, const std::vector<PendingTensor> &tensors,
                  const Metadata &metadata, const std::filesystem::path &path) {
  if (peers.rank() == 0)
    saveTensors(tensors, metadata, path);
  else
    for (const PendingTensor &tensor : tensors)
      tensor.read();
  peers.waitForAll();
}

void saveTensors(const std::vector<PendingTensor> &tensors, Metadata metadata,
                 const std::filesystem::path &path) {
  std::vector<TensorHeader> headers;
  headers.reserve(tensors.size());
  for (const PendingTensor &tensor : tensors)
    headers.push_back(tensor.header);
  ContentSum sum(metadata);
  const bool isSummed = metadata.contains(ContentSum::kKey);
  if (isSummed)
    metadata[ContentSum::kKey] = sum.text();
  AtomicFile file(path);
  const std::string start = makeSafetensorsHeader(headers, metadata);
  file.write(start.data(), start.size());
  for (const auto &[header, read, variable] : tensors) {
    const Values values = read();
    sum.startTensor(header);
    forEachPiece(values, countElements(header.shape), header.dtype,
                 [&](int64_t, std::span<const std::byte> piece) {
                   file.write(piece.data(), piece.size());
                   if (isSummed)
                     sum.add(piece);
                 });
  }
  if (isSummed) {
    metadata[ContentSum::kKey] = sum.text();
    file.patch(0, makeSafetensorsHeader(headers, metadata));
  }
  file.commit();
}

} // namespace memopt
