#include "kernels/fused/CudaTiling.h"

#include "kernels/CudaSource.h"
#include "kernels/fused/CudaRowPasses.h"

#include "kernels/fused/Registers.h"

#include <algorithm>
#include <bit>

namespace memopt::codegen {
namespace {

/// Whether a kernel adds up columns that are too few to fill a GPU.
bool sumsFewColumns(const FusedForm &form) {
  return form.sumsColumns && !form.reducesRows && form.parts == 1 &&
         form.rows >= 32 && form.columns < 32768;
}

/// A thread's pack is 16 bytes of the type that most of the tensors have.
int64_t choosePackWidth(const Launch &launch, const FusedForm &form) {
  int64_t wideMajority = 0;
  for (const View *view : viewsOf(launch))
    if (!view->shape.empty() && isStoredWhole(*view))
      wideMajority += sizeOf(view->dtype) >= 4 ? 1 : -1;
  const bool reduces = form.reducesRows || form.sumsColumns;
  const bool isHalved = reduces ? sumsFewColumns(form) : wideMajority >= 0;
  return std::min<int64_t>(packWidthOf(form.columns), isHalved ? 4 : 8);
}

int64_t countDenseInputs(const Launch &launch, const FusedForm &form) {
  return std::ranges::count_if(launch.inputs, [&](const auto &view) {
    return isReadWhole(*view, form);
  });
}

/// Whether a kernel only reduces, and reads more than a GPU's cache keeps.
bool reducesBeyondCache(const Launch &launch, const FusedForm &form) {
  int64_t bytes = 0;
  for (const auto &input : launch.inputs)
    bytes += isReadWhole(*input, form) ? bytesOf(*input) : 0;
  return bytes > kCachedBytes &&
         std::ranges::none_of(launch.outputs, [&](const auto &output) {
           return form.isPerElement(*output);
         });
}

} // namespace

bool isReadWhole(const View &view, const FusedForm &form) {
  return form.isPerElement(view) && isStoredWhole(view);
}

Tiling::Tiling(const Launch &launch, const FusedForm &form)
    : width(choosePackWidth(launch, form)),
      streams(form.reducesRows && form.columns > kMostColumnsInRegisters),
      goesBack(streams || form.sumsColumns),
      readsOnce(reducesBeyondCache(launch, form) &&
                (!streams || RowPasses(launch, form).count() == 1)),
      unrollsRows(sumsFewColumns(form) && launch.inputs.size() <= 4) {
  const int64_t packs = form.columns / width;
  const int64_t denseInputs = countDenseInputs(launch, form);
  const bool isLight = denseInputs <= 1;
  // Fewer of the smaller blocks would not keep enough loads in flight.
  constexpr int64_t kManyBlocks = 900;
  int64_t most = 128;
  if (streams && isLight && form.rows >= kManyBlocks)
    most = 256;
  else if (form.reducesRows)
    most = form.columns > 4096 ? 512 : 256;
  else if (sumsFewColumns(form))
    most = 4; // Narrow tiles make enough blocks out of few columns.

  const int64_t passes = ceilDiv(packs, most);
  const int64_t wanted = ceilDiv(packs, passes);
  threads = wanted > kWarp
                ? ceilDiv(wanted, kWarp) * kWarp
                : static_cast<int64_t>(std::bit_ceil<uint64_t>(wanted));
  if (streams)
    chunks = isLight ? 2 : 1;
  else if (form.reducesRows)
    chunks = passes;
  else
    tiles = ceilDiv(packs, threads);
  // Column sums of one input measured faster in the smaller blocks.
  const bool isLarge = form.sumsColumns && (!isLight || form.reducesRows ||
                                            form.parts * tiles < kManyBlocks ||
                                            sumsFewColumns(form));
  runs = std::max<int64_t>((isLarge ? 256 : 128) / threads, 1);
  bands = form.sumsColumns ? form.parts : ceilDiv(form.rows, runs);
  // Many inputs are enough loads at once, and would evict what was prefetched.
  prefetches = streams ? isLight : bands * runs < form.rows && denseInputs <= 8;
}

} // namespace memopt::codegen
