#include "kernels/CudaSource.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace memopt::codegen {

CudaSource::CudaSource(const Launch &launch, int64_t threads)
    : views(viewsOf(launch)), threads(threads) {
  const bool isShortened = launch.slots > 0;
  line("using Arguments = Addresses<", views.size() + isShortened, ">;");
  define("kThreads", threads);
  line("INLINE i64 shorten(const Arguments &arguments, i64 size) { return size",
       isShortened ? concat(" / ", launch.slots, " * i64(arguments.at[",
                            views.size(), "])")
                   : "",
       "; }");
}

void CudaSource::define(std::string_view name, int64_t value) {
  line("constexpr i64 ", name, " = ", value, ";");
}

void CudaSource::defineInts(
    std::initializer_list<std::pair<std::string_view, int64_t>> all) {
  for (const auto &[name, value] : all)
    line("constexpr int ", name, " = ", value, ";");
}

void CudaSource::defineIndex(int64_t reach) {
  line("using Index = ", reach < INT32_MAX ? "u32" : "u64", ";");
}

void CudaSource::defineView(std::string_view name, int64_t position) {
  const View &view = *views.at(position);
  text += concat("using ", name, " = View<", position, ", ",
                 cudaTypeOf(view.dtype));
  for (size_t axis = 0; axis < view.strides.size() && axis < 3; ++axis)
    text += concat(", ", view.strides[axis]);
  line(">;");
}

void CudaSource::dispatch(const std::string &suffix, int64_t totalThreads,
                          std::string_view header) {
  const int64_t blocks = ceilDiv(totalThreads, threads);
  if (blocks > INT32_MAX)
    fail("a kernel needs ", blocks, " blocks, which is more than CUDA allows");
  line(header, " NAME_", suffix,
       "(const IN_PLACE Arguments arguments) { takeTurn(); ", suffix,
       "(arguments); }");
  functions.push_back({suffix, blocks, threads});
}

void CudaSource::shortenGrid(int64_t extraBlocks) {
  functions.back().extraBlocks = extraBlocks;
}

std::string_view cudaTypeOf(DType type) {
  constexpr std::array<std::string_view, 13> kNames = {"float",
                                                       "bf16",
                                                       "f16",
                                                       "double",
                                                       "i64",
                                                       "int",
                                                       "short",
                                                       "signed char",
                                                       "unsigned char",
                                                       "bool",
                                                       "unsigned short",
                                                       "u32",
                                                       "u64"};
  return kNames.at(static_cast<size_t>(type));
}

std::string floatLiteral(double value) {
  return concat("__uint_as_float(0x", std::hex,
                std::bit_cast<uint32_t>(static_cast<float>(value)), ")");
}

int64_t packWidthOf(int64_t count) { return std::gcd(count, 8); }

bool hasAlignedPacks(const View &view, int64_t width) {
  const auto isAligned = [&](int64_t count) { return count % width == 0; };
  return !view.shape.empty() && isAligned(view.shape.back()) &&
         view.strides.back() == 1 && isAligned(offsetDivisorOf(view)) &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, isAligned);
}

bool isStoredWhole(const View &view) {
  return view.buffer != kSequence && !std::ranges::count(view.strides, 0);
}

int64_t reachOf(const Launch &launch) {
  int64_t reach = 0;
  for (const View *view : viewsOf(launch))
    reach = std::max({reach, countElements(view->shape),
                      std::inner_product(view->shape.begin(), view->shape.end(),
                                         view->strides.begin(), int64_t{0})});
  return reach;
}

std::string offsetExpression(const View &view, const std::string &row,
                             const std::string &column, int64_t columns) {
  std::string sum = "0";
  const int64_t count = countElements(view.shape);
  int64_t inner = count;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t size = view.shape[axis];
    inner /= size;
    if (view.strides[axis] == 0 || size == 1)
      continue;
    // Naming only the row or only the column lets the compiler hoist the term.
    std::string index =
        concat("(", row, " * ", columns, " + ", column, ") / ", inner);
    if (inner % columns == 0)
      index = concat(row, " / ", inner / columns);
    else if (columns % (inner * size) == 0)
      index = concat("(", column, ") / ", inner);
    if (inner * size < count)
      index += concat(" % ", size);
    sum += concat(" + ", index, " * ", view.strides[axis]);
  }
  return sum;
}

} // namespace memopt::codegen
