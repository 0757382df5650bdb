#include "executor/Variables.h"

#include "base/Error.h"

#include <algorithm>

namespace memopt {

void uploadVariable(Backend &backend, const Variable &variable,
                    const Values &values) {
  const int64_t whole = countElements(variable.shape);
  const int64_t first =
      std::min(variable.share * backend.peers().rank(), whole);
  const int64_t count =
      variable.share > 0 ? std::min(variable.share, whole - first) : whole;
  const Values own{
      .read = [&](int64_t from, int64_t length, void *to,
                  DType type) { values.read(first + from, length, to, type); },
      .mapped = values.mapped};
  Address address = backend.addressOf(variable);
  if (const std::span place = backend.reach(variable); !place.empty())
    forEachSlab(own, count, 1, [&](int64_t from, int64_t length) {
      own.read(from, length, &place[from * sizeOf(variable.dtype)],
               variable.dtype);
    });
  else
    forEachPiece(own, count, variable.dtype,
                 [&](int64_t offset, std::span<const std::byte> piece) {
                   backend.write(address + offset, piece);
                 });
  if (const int64_t used = count * sizeOf(variable.dtype);
      used < bytesOf(variable))
    backend.fill(address + used, bytesOf(variable) - used, std::byte{0});
  if (variable.role == Role::Trained)
    for (const auto &copy : backend.program.variables)
      if (copy->role == Role::Rounded && copy->shape == variable.shape &&
          copy->name == nameRoundedCopy(variable.name))
        uploadVariable(backend, *copy, values);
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
      if (type == variable.dtype)
        return backend.read(
            backend.addressOf(variable) + first * sizeOf(type),
            std::span(static_cast<std::byte *>(to), count * sizeOf(type)));
      const int64_t width = sizeOf(variable.dtype);
      std::vector<std::byte> piece(count * width);
      backend.read(backend.addressOf(variable) + first * width, piece);
      convert(piece.data(), variable.dtype, 1, to, type, count);
    }};
  const auto bytes =
      std::make_shared<std::vector<std::byte>>(collectBytes(backend, variable));
  if (variable.encoding == Encoding::Plain || bytes->empty())
    return viewValues(*bytes, variable.dtype, bytes);
  return decodeValues({QuantizedLayout(variable), std::move(*bytes)}, variable);
}

} // namespace memopt
