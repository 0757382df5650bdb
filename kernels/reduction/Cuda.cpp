#include "kernels/CudaSource.h"
#include "kernels/reduction/Contract.h"

namespace memopt::codegen::reduction {
namespace {

constexpr int64_t kThreads = 256;

CudaSource generateCumulativeSum(const Launch &launch) {
  const std::vector<int64_t> &shape = launch.outputs.at(0)->shape;
  const int64_t rows = countElements(shape) / shape.back();
  CudaSource source(launch, kThreads);
  source.define("kRows", rows);
  source.define("kColumns", shape.back());
  source.define("kReverse", flagAttribute(launch, "reverse"));
  source.defineView("Input", 0);
  source.defineView("Result", 1);
  source.line(getKernelText("CumulativeSum"));
  source.dispatch("cumsum", rows * kWarp);
  return source;
}

CudaSource generateSquaredNorm(const Launch &launch) {
  constexpr int64_t kChunkSize = 16 * kThreads;
  require(launch.workspace != nullptr, "a norm on a GPU needs a workspace");
  const int64_t blocks = bytesOf(*launch.workspace) / sizeOf(DType::F32);
  const int64_t tensors = std::ssize(launch.inputs);
  std::string types;
  std::string counts;
  std::string packed;
  std::string firstChunks = "0";
  int64_t chunks = 0;
  for (const auto &input : launch.inputs) {
    const int64_t count = countElements(input->shape);
    types += concat(static_cast<int>(input->dtype), ", ");
    counts += concat(count, ", ");
    chunks += ceilDiv(count, kChunkSize);
    firstChunks += concat(", ", chunks);
    packed +=
        concat(offsetDivisorOf(*input) % 8 == 0 ? count / 8 * 8 : 0, ", ");
  }
  CudaSource source(launch, kThreads);
  source.define("kBlocks", blocks);
  source.define("kTensors", tensors);
  source.define("kChunkSize", kChunkSize);
  source.define("kBf16", static_cast<int>(DType::BF16));
  source.define("kF16", static_cast<int>(DType::F16));
  source.line("__constant__ int kTypes[] = {", types, "};");
  source.line("__constant__ u64 kCounts[] = {", counts, "};");
  source.line("__constant__ u64 kPacked[] = {", packed, "};");
  source.line("__constant__ u64 kFirstChunks[] = {", firstChunks, "};");
  source.defineView("Result", tensors);
  source.line("using Partials = View<", tensors + 1, ", float>;");
  source.line(getKernelText("SquaredNorm"));
  source.dispatch("partial", blocks * kThreads);
  source.dispatch("total", kThreads);
  return source;
}

} // namespace

std::optional<CudaSource> generate(const Launch &launch) {
  return (launch.kernel == kSquaredNorm ? generateSquaredNorm
                                        : generateCumulativeSum)(launch);
}

} // namespace memopt::codegen::reduction
