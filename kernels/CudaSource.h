#ifndef MEMOPT_KERNELS_CUDASOURCE_H
#define MEMOPT_KERNELS_CUDASOURCE_H

#include "kernels/Contract.h"

#include <optional>

namespace memopt::codegen {

constexpr int64_t kWarp = 32;
/// About what the largest GPUs' caches keep from one kernel to the next.
constexpr int64_t kCachedBytes = 32 << 20;

/// The text of a file of kernels/, by its name without the extension.
std::string_view getKernelText(std::string_view name);

/// The CUDA for one launch, with its shapes as constants. Only numbers and our
/// own identifiers enter it, never a name from the model.
struct CudaSource {
  /// Defines `Arguments`, `kThreads` and `shorten(arguments, size)`.
  CudaSource(const Launch &launch, int64_t threads);

  template <typename... Parts>
  void line(const Parts &...parts) {
    text += concat(parts..., "\n");
  }
  void define(std::string_view name, int64_t value);
  void
  defineInts(std::initializer_list<std::pair<std::string_view, int64_t>> all);
  /// Defines `Index` as the narrowest type for values up to `reach`.
  void defineIndex(int64_t reach);
  /// Names the view at a position of viewsOf(launch).
  void defineView(std::string_view name, int64_t position);

  /// Runs the function `suffix`, as a kernel with at least this many threads.
  /// `header` starts its declaration.
  void dispatch(const std::string &suffix, int64_t totalThreads,
                std::string_view header = "KERNEL(1)");

  /// The last function's blocks go through the slots in order. So a shortened
  /// launch needs only its share of them, and `extraBlocks` more.
  void shortenGrid(int64_t extraBlocks = 1);

  struct Function {
    std::string suffix;
    int64_t blocks;
    int64_t threads;
    int64_t sharedBytes = 0;
    int64_t extraBlocks = -1;
  };

  std::vector<const View *> views;
  int64_t threads;
  std::string text;
  std::vector<Function> functions;
  /// It runs only if a library has no kernel for the launch.
  bool isSpare = false;
};

std::string_view cudaTypeOf(DType type);
std::string floatLiteral(double value);

/// The widest pack, of at most 8 elements, that divides `count`.
int64_t packWidthOf(int64_t count);

/// Whether a view can be read in whole packs of this width.
bool hasAlignedPacks(const View &view, int64_t width);

/// Whether a view reads stored elements, and none of them twice.
bool isStoredWhole(const View &view);

/// A bound on the positions and offsets in a launch's views.
int64_t reachOf(const Launch &launch);

/// An expression for the offset in `view` of the element at row-major position
/// `row * columns + column`.
std::string offsetExpression(const View &view, const std::string &row,
                             const std::string &column, int64_t columns);

/// From the `generate` of the kernel's family. Nothing where a library runs it.
std::optional<CudaSource> generateCuda(const Launch &launch);

/// Gives each launch its dispatches, and the program its modules.
void addCudaModules(Program &program, int architecture);

} // namespace memopt::codegen

#endif
