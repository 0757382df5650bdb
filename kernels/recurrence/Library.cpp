// One recurrent layer, or its gradient, on cuDNN.

#include "cuda/Cudnn.h"

#include "base/Error.h"
#include "kernels/recurrence/Contract.h"

#include <array>
#include <bit>
#include <utility>

namespace memopt::cuda {
namespace {

using Form = RecurrenceForm;

class RecurrencePlan {
public:
  RecurrencePlan(cudnnHandle_t handle, const Launch &launch)
      : handle(handle), form(launch), type(toCudnnDataType(form.dtype)),
        mode(form.reserveWidth > 1 ? CUDNN_FWD_MODE_TRAINING
                                   : CUDNN_FWD_MODE_INFERENCE),
        inputCount(launch.inputs.size()) {
    require(launch.workspace != nullptr, "cuDNN needs a workspace");
    describeLayer();
    input = describeSequence(form.features);
    output = describeSequence(form.directions * form.units);
    describeState();
    checkWeights();
    MEMOPT_CUDNN(cudnnGetRNNTempSpaceSizes, handle, layer, mode, input,
                 &workspaceBytes, &reserveBytes);
    const auto checkRoom = [&](size_t needed, int64_t planned,
                               const char *what) {
      if (std::cmp_greater(needed, planned))
        fail("cuDNN needs ", needed, " bytes of ", what, ", and the plan has ",
             planned, ", for ", signatureOf(launch));
    };
    checkRoom(workspaceBytes, workspaceBytesOf(launch), "workspace");
    if (mode == CUDNN_FWD_MODE_INFERENCE)
      reserveBytes = 0;
    checkRoom(reserveBytes, form.batch * form.reserveWidth * sizeOf(form.dtype),
              "reserve space");
  }

  void run(std::span<Address> addresses, CUstream stream) {
    const std::span in = addresses.first(inputCount);
    const std::span out = addresses.subspan(inputCount);
    Address workspace = addresses.back();
    const auto cellOf = [&](std::span<Address> list, size_t position) {
      return form.cell == Form::Cell::Lstm ? list[position] : nullptr;
    };
    if (!form.isGradient) {
      MEMOPT_CUDNN(
          cudnnRNNForward, handle, layer, mode, nullptr, input, in[Form::Input],
          output, out[Form::Output], state, in[Form::Hidden], nullptr, state,
          cellOf(in, Form::FirstCell), cellOf(out, Form::LastCell), weightBytes,
          in[Form::Weights], workspaceBytes, workspace, reserveBytes,
          reserveBytes > 0 ? out[Form::Reserve] : nullptr);
      return;
    }
    MEMOPT_CUDNN(cudnnRNNBackwardData_v8, handle, layer, nullptr, output,
                 in[Form::SavedOutput], in[Form::OutputGradient], input,
                 out[Form::Input], state, in[Form::Hidden], nullptr,
                 out[Form::Hidden], state, cellOf(in, Form::SavedFirstCell),
                 cellOf(in, Form::LastCellGradient),
                 cellOf(out, Form::FirstCell), weightBytes, in[Form::Weights],
                 workspaceBytes, workspace, reserveBytes,
                 in[Form::SavedReserve]);
    if (form.isFrozen)
      return;
    // cuDNN can only add to the gradient.
    MEMOPT_DRIVER(cuMemsetD8Async, toDevicePointer(out[Form::Weights]), 0,
                  weightBytes, stream);
    MEMOPT_CUDNN(cudnnRNNBackwardWeights_v8, handle, layer,
                 CUDNN_WGRAD_MODE_ADD, nullptr, input, in[Form::Input], state,
                 in[Form::Hidden], output, in[Form::SavedOutput], weightBytes,
                 out[Form::Weights], workspaceBytes, workspace, reserveBytes,
                 in[Form::SavedReserve]);
  }

private:
  void describeLayer() {
    constexpr std::array kCells = {CUDNN_RNN_RELU, CUDNN_RNN_TANH, CUDNN_LSTM,
                                   CUDNN_GRU};
    cudnnDropoutDescriptor_t none = nullptr;
    MEMOPT_CUDNN(cudnnCreateDropoutDescriptor, &none);
    cleanups.add(MEMOPT_FUNCTION(Cudnn, cudnnDestroyDropoutDescriptor), none);
    MEMOPT_CUDNN(cudnnSetDropoutDescriptor, none, handle, 0, nullptr, 0, 0);
    MEMOPT_CUDNN(cudnnCreateRNNDescriptor, &layer);
    cleanups.add(MEMOPT_FUNCTION(Cudnn, cudnnDestroyRNNDescriptor), layer);
    const auto units = static_cast<int32_t>(form.units);
    // CUDNN_FMA_MATH keeps fp32 out of TF32.
    MEMOPT_CUDNN(
        cudnnSetRNNDescriptor_v8, layer, CUDNN_RNN_ALGO_STANDARD,
        kCells.at(static_cast<size_t>(form.cell)), CUDNN_RNN_DOUBLE_BIAS,
        form.directions == 2 ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL,
        CUDNN_LINEAR_INPUT, type, CUDNN_DATA_FLOAT,
        form.dtype == DType::F32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH,
        static_cast<int32_t>(form.features), units, units, 1, none,
        CUDNN_RNN_PADDED_IO_DISABLED);
  }

  cudnnRNNDataDescriptor_t describeSequence(int64_t width) {
    if (form.steps > kMostCudnnSteps)
      fail("a recurrence has ", form.steps, " steps, and cuDNN runs at most ",
           kMostCudnnSteps);
    cudnnRNNDataDescriptor_t sequence = nullptr;
    MEMOPT_CUDNN(cudnnCreateRNNDataDescriptor, &sequence);
    cleanups.add(MEMOPT_FUNCTION(Cudnn, cudnnDestroyRNNDataDescriptor),
                 sequence);
    const std::vector lengths(form.batch, static_cast<int>(form.steps));
    MEMOPT_CUDNN(cudnnSetRNNDataDescriptor, sequence, type,
                 CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, lengths[0],
                 static_cast<int>(form.batch), static_cast<int>(width),
                 lengths.data(), nullptr);
    return sequence;
  }

  cudnnTensorDescriptor_t createTensor() {
    cudnnTensorDescriptor_t tensor = nullptr;
    MEMOPT_CUDNN(cudnnCreateTensorDescriptor, &tensor);
    cleanups.add(MEMOPT_FUNCTION(Cudnn, cudnnDestroyTensorDescriptor), tensor);
    return tensor;
  }

  void describeState() {
    const std::array shape = {static_cast<int>(form.directions),
                              static_cast<int>(form.batch),
                              static_cast<int>(form.units)};
    const std::array strides = {shape[1] * shape[2], shape[2], 1};
    state = createTensor();
    MEMOPT_CUDNN(cudnnSetTensorNdDescriptor, state, type, 3, shape.data(),
                 strides.data());
  }

  /// cuDNN does not promise where in their vector the weights lie.
  void checkWeights() {
    MEMOPT_CUDNN(cudnnGetRNNWeightSpaceSize, handle, layer, &weightBytes);
    const int64_t width = sizeOf(form.dtype);
    bool agrees = std::cmp_equal(weightBytes, form.weightCount() * width);
    // It only adds offsets to this address.
    const auto *start = std::bit_cast<const std::byte *>(kAlignment);
    cudnnTensorDescriptor_t matrixShape = createTensor();
    cudnnTensorDescriptor_t biasShape = createTensor();
    for (int direction = 0; direction < form.directions; ++direction) {
      for (int index = 0; index < 2 * form.gates(); ++index) {
        void *matrix = nullptr;
        void *bias = nullptr;
        MEMOPT_CUDNN(cudnnGetRNNWeightParams, handle, layer, direction,
                     weightBytes, start, index, matrixShape, &matrix, biasShape,
                     &bias);
        const int64_t row = index % form.gates() * form.units;
        const int64_t matrixAt =
            index < form.gates()
                ? form.inputMatrix(direction) + row * form.features
                : form.recurrentMatrix(direction) + row * form.units;
        const int64_t biasAt = form.inputBias(direction) + index * form.units;
        agrees = agrees && matrix == start + matrixAt * width &&
                 bias == start + biasAt * width;
      }
    }
    if (!agrees)
      fail("this cuDNN lays out a recurrence's weights in a way that memopt "
           "does not know; use cuDNN 9.19");
  }

  cudnnHandle_t handle;
  Form form;
  cudnnDataType_t type;
  cudnnForwardMode_t mode;
  size_t inputCount;
  Cleanups cleanups;
  cudnnRNNDescriptor_t layer = nullptr;
  cudnnRNNDataDescriptor_t input = nullptr;
  cudnnRNNDataDescriptor_t output = nullptr;
  cudnnTensorDescriptor_t state = nullptr;
  size_t weightBytes = 0;
  size_t workspaceBytes = 0;
  size_t reserveBytes = 0;
};

} // namespace

std::unique_ptr<KernelProvider> recurrence::createProvider(Device &device) {
  return std::make_unique<CudnnKernels<RecurrencePlan>>(device);
}

} // namespace memopt::cuda
