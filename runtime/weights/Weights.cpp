#include "weights/Weights.h"

#include "base/Checksum.h"
#include "base/Error.h"
#include "weights/Quantize.h"

#include <algorithm>
#include <future>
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

uint64_t initializeVariables(Backend &backend, const Program &program,
                             WeightSource &source) {
  cpu::ThreadPool threads;
  cpu::ThreadPool quantizers;
  std::string samples;
  uint64_t frozen = 0;
  // One weight is uploaded while the next is quantized.
  std::future<Quantized> quantizing;
  const Variable *awaited = nullptr;
  const auto uploadAwaited = [&](const Variable *next, const Values &values) {
    const Variable *done = std::exchange(awaited, next);
    const std::vector<std::byte> codes =
        done ? quantizing.get().bytes : std::vector<std::byte>();
    if (next)
      quantizing = std::async(std::launch::async, [next, values, &quantizers] {
        Quantized result = quantize(*next, values, quantizers);
        releasePages(values.mapped);
        return result;
      });
    if (done)
      uploadVariable(backend, *done, viewValues(codes, done->dtype));
  };
  for (const auto &owned : program.variables) {
    const Variable &variable = *owned;
    Address address = backend.addressOf(variable);
    if (variable.role == Role::Constant) {
      backend.write(address, std::as_bytes(std::span(variable.data)));
    } else if (isParameter(variable) || variable.role == Role::Buffer) {
      const Values values = source.read(variable);
      const std::string sample =
          sampleValues(values, countElements(modelShapeOf(variable)));
      samples += sample;
      // A sum, since the order of variables depends on the plan.
      if (variable.role == Role::Frozen)
        frozen += Checksum().add(variable.name).add(sample).value();
      if (variable.encoding == Encoding::Plain) {
        uploadVariable(backend, variable, spreadValues(values, threads));
        releasePages(values.mapped);
      } else {
        uploadAwaited(&variable, values);
      }
    } else if (variable.initial == 0) {
      backend.fill(address, bytesOf(variable), std::byte{0});
    } else {
      uploadVariable(backend, variable, constantValues(variable.initial));
    }
  }
  uploadAwaited(nullptr, {});
  backend.peers().requireSame(samples, "weights");
  return frozen;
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
          }};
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
  for (const auto &[header, read] : tensors) {
    const Values values = read();
    sum.startTensor(header);
    forEachPiece(values, countElements(header.shape), header.dtype,
                 [&](int64_t, std::span<const std::byte> piece) {
                   file.write(piece.data(), piece.size());
                   if (isSummed)
                     sum.add(piece);
                 });
    releasePages(values.mapped);
  }
  if (isSummed) {
    metadata[ContentSum::kKey] = sum.text();
    file.patch(0, makeSafetensorsHeader(headers, metadata));
  }
  file.commit();
}

} // namespace memopt
