#include "memopt/Transforms/Passes.h"

#include "kernels/attention/Tiles.h"
#include "kernels/causal_convolution/Contract.h"
#include "kernels/convolution/Contract.h"
#include "kernels/experts/Tiles.h"
#include "kernels/fp8/Contract.h"
#include "kernels/linear_attention/Tiles.h"
#include "kernels/recurrence/Contract.h"
#include "kernels/selective_scan/Contract.h"
#include "kernels/thin_pair/Contract.h"
#include "memopt/Dialect/Graph/Launches.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_CHOOSEKERNELS
#include "memopt/Transforms/Passes.h.inc"

namespace {

using namespace graph;

/// cuBLASLt takes the best algorithm that fits the cap. It needs much only to
/// split a deep product whose result is too small to fill the chip.
int64_t capWorkspace(MatmulOp op) {
  const int64_t partialBytes = countOf(op) * int64_t{sizeof(float)};
  const bool maySplit = op.getDepth() >= 1024 && partialBytes <= 16 * kMiB;
  return maySplit ? std::min(32 * kMiB, 16 * partialBytes)
                  : std::min(2 * kMiB, partialBytes);
}

/// cuDNN takes the best engine that fits the cap. On tensor cores it needs room
/// for partial sums of a filter's gradient, and for a copy of a tensor whose
/// channels it must pad. Its other engines may copy all three to another order.
int64_t capConvolutionWorkspace(const Launch &launch) {
  const ConvolutionForm form(launch);
  const std::vector<const View *> views = viewsOf(launch);
  const int64_t partialBytes = 4 * countElements(views[form.filter]->shape);
  int64_t cap = 2 * kMiB + 2 * partialBytes;
  if (form.filter == ConvolutionForm::kResult)
    cap += std::min(32 * kMiB, 256 * partialBytes);
  const bool isPlain = form.groups == 1 && form.dtype != DType::F32;
  for (const View *view : views) {
    const int64_t channels = view->shape.back();
    if (!isPlain || channels % 8 != 0)
      cap += bytesOf(*view) / channels * ceilDiv(channels, 8) * 8;
  }
  return cap;
}

/// A gradient keeps one f32 per query. cuDNN also sums the query's gradient in
/// f32, and with grouped heads holds those of keys and values for every head.
/// Two lengths per batch row may be passed to it.
int64_t measureWorkspace(const AttentionForm &n, bool usesCudnn) {
  constexpr int64_t kCudnnBookkeeping = int64_t{16} * 1024;
  if (!n.isGradient)
    return usesCudnn ? kCudnnBookkeeping : 0;
  if (!usesCudnn)
    return 4 * n.groups * n.heads * n.slots;
  const auto padded = [](int64_t size, int64_t tile) {
    return ceilDiv(size, tile) * tile;
  };
  const int64_t features = padded(n.keySize, 64);
  int64_t perHead = 4 * padded(n.queries, 128) * (features + 2);
  if (n.heads != n.keyHeads)
    perHead += 4 * padded(n.keys, 128) * features;
  return kCudnnBookkeeping + n.batch * (8 + n.heads * perHead);
}

/// What cuDNN has engines for, forward and backward. Some of them round the
/// rate of dropout to sixteenths.
bool suitsCudnn(const AttentionForm &n, const Target &target) {
  return target.hasCudnnAttention && n.dropout == 0 &&
         std::max(n.batch, n.heads) <= UINT16_MAX && n.keySize == n.valueSize &&
         n.keySize <= (target.architecture == 90 ? 256 : 128) &&
         !n.isPacked() && n.blocks < 0 && n.sinks < 0 && n.softcap == 0 &&
         n.queries > 1 && n.keys > 1 && (n.bias < 0 || n.keys % 8 == 0) &&
         (n.window == 0 || n.keys == n.queries);
}

bool areTilesFaster(const AttentionForm &n) {
  // A bias slows cuDNN more than it slows products by warp groups.
  if (n.hasWarpGroups && n.keySize >= 64 && n.bias >= 0)
    return true;
  // cuDNN's passes over its f32 sums outweigh the products of a narrow window.
  constexpr int64_t kFewKeys = 512;
  return n.window > 0 && n.countKeysSeen() <= kFewKeys &&
         3 * n.countKeysVisited() <= realProduct(n.keys, n.causal ? 0.5 : 1);
}

template <typename Op>
void chooseAttention(Op op, const Target &target) {
  AttentionForm n(describeLaunch(op, Layout::dense));
  n.sharedBytes = target.getSharedBytes();
  n.hasWarpGroups = target.architecture == 90;
  n.mmaDepth = target.getMmaDepth();
  const bool suitsTiles = target.isGpu() && !planTiles(n).empty();
  op.setCudnn(suitsTiles && suitsCudnn(n, target) && !areTilesFaster(n));
  op.setTiled(suitsTiles && !op.getCudnn());
  if (target.isGpu())
    op.setSharedBytes(n.sharedBytes);
  // Tiles also stand in where cuDNN proves to have no engine.
  if (suitsTiles) {
    op.setMmaDepth(n.mmaDepth);
    op.setWarpGroups(n.hasWarpGroups);
  }
  op.setWorkspace(measureWorkspace(n, op.getCudnn()));
}

template <typename Op>
LogicalResult chooseLinearAttention(Op op, const Target &target) {
  if (!target.isGpu())
    return success();
  if (const int64_t size = shapeOf(op.getKey())[3];
      size > LinearAttentionForm::kMostKeyFeatures)
    return op.emitError() << "linear attention has keys of " << size
                          << " features, and a GPU takes at most "
                          << LinearAttentionForm::kMostKeyFeatures
                          << "; use --target=cpu";
  const Type element = elementOf(op.getValue());
  if (!element.isF32() && target.architecture >= (element.isF16() ? 75 : 80))
    op.setMmaDepth(target.getMmaDepth());
  op.setSharedBytes(target.getSharedBytes());
  op.setWorkspace(
      LinearTiles(LinearAttentionForm(describeLaunch(op, Layout::dense)))
          .measureWorkspace());
  return success();
}

template <typename Op>
void chooseExperts(Op op, const Target &target) {
  if (!target.isGpu())
    return;
  const auto describe = [&] {
    return ExpertsForm(describeLaunch(op, Layout::dense));
  };
  op.setMmaDepth(suitsTensorCores(describe()) ? target.getMmaDepth() : 0);
  op.setWarpGroups(op.getMmaDepth() > 0 && target.architecture == 90);
  op.setSharedBytes(target.getSharedBytes());
  const ExpertsForm form = describe();
  op.setWorkspace(ExpertTiles(form).measureWorkspace(form));
}

/// An upper bound on what cudnnGetRNNTempSpaceSizes gives in cuDNN 9.19. Per
/// direction, that is a copy of the weights, buffers over the steps, and room
/// for cuBLASLt, which is 8 MiB there.
int64_t boundWorkspace(const RecurrenceForm &n, bool trains) {
  const int64_t gates = n.gates() * n.units;
  int64_t perRow =
      n.steps * std::max(gates + 2 * n.units, 2 * n.features + n.units);
  if (n.directions == 1)
    perRow = std::max(
        std::min<int64_t>(n.steps, 256) * gates,
        trains ? n.steps * (n.units + std::max(n.units, n.features)) : 0);
  const int64_t elements =
      n.weightCount() + n.directions * n.batch * (perRow + 12 * n.units);
  return n.directions * 9 * kMiB + elements * sizeOf(n.dtype);
}

LogicalResult chooseRecurrence(RecurrenceOp op, const Target &target) {
  // cuDNN adds a few hundred bytes, to align the parts of its reserve.
  constexpr int64_t kSpareElements = 1024;
  const RecurrenceForm n(describeLaunch(op, Layout::dense));
  if (target.isGpu() && n.steps > kMostCudnnSteps)
    return op.emitError() << "a recurrence has " << n.steps
                          << " steps, and cuDNN runs at most "
                          << kMostCudnnSteps
                          << "; cut the sequences, or use --target=cpu";
  const bool trains = !op.getReserve().use_empty();
  const int64_t width = n.reservePerRow() +
                        (target.isGpu() ? ceilDiv(kSpareElements, n.batch) : 0);
  op.getReserve().setType(
      op.getReserve().getType().clone({n.batch, trains ? width : 1}));
  op.setCudnn(target.isGpu());
  op.setWorkspace(target.isGpu() ? boundWorkspace(n, trains) : 0);
  return success();
}

struct ChooseKernels : impl::ChooseKernelsBase<ChooseKernels> {
  void runOnOperation() override {
    const Target target = Target::of(getOperation());
    const auto onGpu = [&](int64_t bytes) {
      return target.isGpu() ? bytes : 0;
    };
    getOperation().walk([&](Kernel kernel) {
      TypeSwitch<Operation *>(kernel)
          .Case([&](MatmulOp op) { op.setWorkspace(onGpu(capWorkspace(op))); })
          .Case([&](ThinPairOp op) {
            const ThinPairForm form(describeLaunch(op, Layout::dense));
            op.setWorkspace(onGpu(form.measureWorkspace()));
          })
          .Case([&](Fp8MatmulOp op) { op.setWorkspace(onGpu(2 * kMiB)); })
          .Case([&](RoundWeightOp op) {
            op.setWorkspace(
                onGpu(RoundWeightForm::kPeaks * int64_t{sizeof(float)}));
          })
          .Case<AttentionOp, AttentionGradOp>(
              [&](auto op) { chooseAttention(op, target); })
          .Case<ExpertMatmulOp, ExpertOuterOp>(
              [&](auto op) { chooseExperts(op, target); })
          .Case<ConvolutionOp, TransposedConvolutionOp, FilterGradOp>(
              [&](auto op) {
                op.setWorkspace(onGpu(capConvolutionWorkspace(
                    describeLaunch(op, Layout::dense))));
              })
          .Case([&](RecurrenceOp op) {
            if (failed(chooseRecurrence(op, target)))
              signalPassFailure();
          })
          .Case([&](RecurrenceGradOp op) {
            op.setCudnn(target.isGpu());
            op.setFrozen(op.getWeightsGrad().use_empty());
            op.setWorkspace(onGpu(boundWorkspace(
                RecurrenceForm(describeLaunch(op, Layout::dense)),
                /*trains=*/true)));
          })
          .Case<LinearAttentionOp, LinearAttentionGradOp>([&](auto op) {
            if (failed(chooseLinearAttention(op, target)))
              signalPassFailure();
          })
          .Case([&](CausalFilterGradOp op) {
            const CausalConvolutionForm form(describeLaunch(op, Layout::dense));
            op.setWorkspace(onGpu(form.measureWorkspace()));
          })
          .Case([&](SelectiveScanGradOp op) {
            const SelectiveScanForm form(describeLaunch(op, Layout::dense));
            op.setWorkspace(onGpu(form.measureWorkspace()));
          })
          .Case([&](SquaredNormOp op) {
            // One partial sum for each block of threads.
            constexpr int64_t kBlocks = 1024;
            op.setWorkspace(onGpu(kBlocks * int64_t{sizeof(float)}));
          });
    });
  }
};

} // namespace
} // namespace memopt
