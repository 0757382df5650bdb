#include "weights/Weights.h"

#include "base/Checksum.h"
#include "base/Error.h"
#include "weights/Quantize.h"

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
  std::string samples;
  uint64_t frozen = 0;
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
      if (variable.encoding == Encoding::Plain)
        uploadVariable(backend, variable, spreadValues(values, threads));
      else
        uploadVariable(backend, variable,
                       viewValues(quantize(variable, values, threads).bytes,
                                  variable.dtype));
      releasePages(values.mapped);
    } else if (variable.initial == 0) {
      backend.fill(address, bytesOf(variable), std::byte{0});
    } else {
      uploadVariable(backend, variable, constantValues(variable.initial));
    }
  }
  backend.peers().requireSame(samples, "weights");
  return frozen;
}

bool isStatistic(const Program &program, const Variable &variable) {
  if (variable.role != Role::Buffer)
    return false;
  for (const auto &entry : program.entries)
    for (const Launch *launch : launchesOf(*entry))
      for (const auto &output : launch->outputs)
        if (const int32_t index = entry->buffers.at(output->buffer)->variable;
            index >= 0 && program.variables[index].get() == &variable)
          return true;
  return false;
}

bool isModelState(const Program &program, const Variable &variable) {
  return isParameter(variable) || isStatistic(program, variable) ||
         (variable.role == Role::Buffer && variable.saved);
}

void uploadVariable(Backend &backend, const Variable &variable,
                    const Values &values) {
  const int64_t whole = countElements(variable.shape);
  const int64_t first =
      std::min(variable.share * backend.peers().rank(), whole);
  const int64_t count =
      variable.share > 0 ? std::min(variable.share, whole - first) : whole;
  const Values own{[&](int64_t from, int64_t length, void *to, DType type) {
    values.read(first + from, length, to, type);
  }};
  Address address = backend.addressOf(variable);
  forEachPiece(own, count, variable.dtype,
               [&](int64_t offset, std::span<const std::byte> piece) {
                 backend.write(address + offset, piece);
               });
  if (const int64_t used = count * sizeOf(variable.dtype);
      used < bytesOf(variable))
    backend.fill(address + used, bytesOf(variable) - used, std::byte{0});
}

/// A variable's bytes from all ranks that have some. Only rank 0 gets them.
static std::vector<std::byte> collectBytes(Backend &backend,
                                           const Variable &variable) {
  constexpr int64_t kPieceBytes = 16 * kMiB;
  Peers &peers = backend.peers();
  const int64_t size = bytesOf(variable);
  const int64_t shares = variable.share > 0 ? peers.count() : 1;
  std::vector<std::byte> whole(peers.rank() == 0 ? shares * size : 0);
  for (int64_t offset = 0; offset < size; offset += kPieceBytes) {
    const int64_t length = std::min(kPieceBytes, size - offset);
    std::vector<std::byte> pieces(length);
    backend.read(backend.addressOf(variable) + offset, pieces);
    if (shares > 1)
      pieces = peers.gather(pieces);
    for (int64_t rank = 0; rank < shares && !whole.empty(); ++rank)
      std::copy_n(pieces.begin() + rank * length, length,
                  whole.begin() + rank * size + offset);
  }
  return whole;
}

Values downloadVariable(Backend &backend, const Variable &variable) {
  if (variable.encoding == Encoding::Plain && variable.share == 0)
    return {[&](int64_t first, int64_t count, void *to, DType type) {
      const int64_t width = sizeOf(variable.dtype);
      std::vector<std::byte> piece(count * width);
      backend.read(backend.addressOf(variable) + first * width, piece);
      convert(piece.data(), variable.dtype, 1, to, type, count);
    }};
  const auto bytes =
      std::make_shared<std::vector<std::byte>>(collectBytes(backend, variable));
  if (variable.encoding == Encoding::Plain || bytes->empty())
    return viewValues(*bytes, variable.dtype, bytes);
  return decodeValues({QuantizedLayout(variable), std::move(*bytes)},
                      variable.rows, variable.transposed);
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
