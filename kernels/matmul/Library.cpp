// Matrix products on cuBLASLt. It is column-major, so a row-major C = A B is
// run as C' = B' A', which also puts the bias along its rows as it requires.

#include "cuda/Kernel.h"
#include "kernels/matmul/Contract.h"

#include <algorithm>
#include <cublasLt.h>
#include <map>

#define MEMOPT_CUBLAS(function, ...)                                           \
  checkCublas(MEMOPT_FUNCTION(CublasLt, function)(__VA_ARGS__), #function)

namespace memopt::cuda {
namespace {

void checkCublas(cublasStatus_t status, const char *call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(call, " failed: ",
         MEMOPT_FUNCTION(CublasLt, cublasLtGetStatusString)(status));
}

cudaDataType_t toCudaType(DType type) {
  if (type == DType::U8)
    return CUDA_R_8F_E4M3;
  if (type == DType::BF16)
    return CUDA_R_16BF;
  return type == DType::F16 ? CUDA_R_16F : CUDA_R_32F;
}

/// The descriptors and the algorithm for products of one signature.
class Product {
public:
  Product(cublasLtHandle_t handle, const Launch &launch, int64_t used)
      : handle(handle), form(launch, used), inputs(launch.inputs.size()),
        workspaceBytes(workspaceBytesOf(launch)) {
    // CUBLAS_COMPUTE_32F keeps fp32 products out of TF32.
    MEMOPT_CUBLAS(cublasLtMatmulDescCreate, &operation, CUBLAS_COMPUTE_32F,
                  CUDA_R_32F);
    cleanups.add(MEMOPT_FUNCTION(CublasLt, cublasLtMatmulDescDestroy),
                 operation);
    first = describeOperand(form.depth, form.columns, form.rhs,
                            CUBLASLT_MATMUL_DESC_TRANSA);
    second = describeOperand(form.rows, form.depth, form.lhs,
                             CUBLASLT_MATMUL_DESC_TRANSB);
    result = describeMatrix(form.resultType, form.columns, form.rows,
                            form.columns, form.rows * form.columns);
    if (form.hasBias) {
      setAttribute(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      // The heuristic looks only at the alignment of this pointer.
      setAttribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                   uintptr_t{alignmentOf(*launch.inputs[2])});
    }
    if (form.isFp8)
      setAttribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                   uintptr_t{alignmentOf(*launch.inputs[MatmulForm::kScale])});
    chooseAlgorithm(launch);
  }

  void run(std::span<Address> addresses, CUstream stream) {
    if (form.hasBias)
      setAttribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, addresses[2]);
    if (form.isFp8)
      setAttribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                   addresses[MatmulForm::kScale]);
    Address output = addresses[inputs];
    const float one = 1;
    const float keep = form.hasAddend ? 1 : 0;
    MEMOPT_CUBLAS(cublasLtMatmul, handle, operation, &one, addresses[1], first,
                  addresses[0], second, &keep,
                  form.hasAddend ? addresses[inputs - 1] : output, result,
                  output, result, &algorithm,
                  workspaceBytes > 0 ? addresses.back() : nullptr,
                  workspaceBytes, stream);
  }

  bool usesWorkspace() const { return workspaceBytes > 0; }

private:
  template <typename T>
  void setAttribute(cublasLtMatmulDescAttributes_t attribute, T value) {
    MEMOPT_CUBLAS(cublasLtMatmulDescSetAttribute, operation, attribute,
                  static_cast<const void *>(&value), sizeof(T));
  }

  cublasLtMatrixLayout_t describeMatrix(DType type, int64_t height,
                                        int64_t width, int64_t leading,
                                        int64_t batchStride) {
    if (width > 1)
      longestLineBytes = std::max(longestLineBytes, leading * sizeOf(type));
    cublasLtMatrixLayout_t layout = nullptr;
    MEMOPT_CUBLAS(cublasLtMatrixLayoutCreate, &layout, toCudaType(type), height,
                  width, width == 1 ? height : leading);
    cleanups.add(MEMOPT_FUNCTION(CublasLt, cublasLtMatrixLayoutDestroy),
                 layout);
    if (form.batch > 1) {
      const auto count = static_cast<int32_t>(form.batch);
      MEMOPT_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout,
                    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof(count));
      MEMOPT_CUBLAS(cublasLtMatrixLayoutSetAttribute, layout,
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batchStride,
                    sizeof(batchStride));
    }
    return layout;
  }

  cublasLtMatrixLayout_t
  describeOperand(int64_t rows, int64_t columns,
                  const MatmulForm::Strides &strides,
                  cublasLtMatmulDescAttributes_t transposition) {
    const bool isRowMajor = (columns == 1 || strides.column == 1) &&
                            (rows == 1 || strides.row >= columns);
    setAttribute(transposition, isRowMajor ? CUBLAS_OP_N : CUBLAS_OP_T);
    const int64_t height = isRowMajor ? columns : rows;
    const int64_t width = isRowMajor ? rows : columns;
    return describeMatrix(form.dtype, height, width,
                          isRowMajor ? strides.row : strides.column,
                          strides.batch);
  }

  void chooseAlgorithm(const Launch &launch) {
    cublasLtMatmulPreference_t preference = nullptr;
    MEMOPT_CUBLAS(cublasLtMatmulPreferenceCreate, &preference);
    cleanups.add(MEMOPT_FUNCTION(CublasLt, cublasLtMatmulPreferenceDestroy),
                 preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute,
                            auto value) {
      MEMOPT_CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference, attribute,
                    &value, sizeof(value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
           alignmentOf(*launch.inputs[1]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
           alignmentOf(*launch.inputs[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
           alignmentOf(form.hasAddend ? *launch.inputs.back()
                                      : *launch.outputs[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
           alignmentOf(*launch.outputs[0]));
    // A split product must add its parts in fp32.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    // Without a workspace, no algorithm splits the depth.
    for (const uint64_t most : {workspaceBytes, uint64_t{0}}) {
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most);
      cublasLtMatmulHeuristicResult_t best{};
      int found = 0;
      MEMOPT_CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle, operation, first,
                    second, result, result, preference, 1, &best, &found);
      if (found > 0 && !mayBeWrong(best.algo)) {
        algorithm = best.algo;
        workspaceBytes = best.workspaceSize;
        return;
      }
    }
    fail("cuBLASLt has no kernel for ", signatureOf(launch));
  }

  /// Up to CUDA 13.4, algorithm 66 leaves out the last terms if parts of whole
  /// tiles do not cover the depth. It also overflows on rows of 2 GiB.
  bool mayBeWrong(const cublasLtMatmulAlgo_t &offer) const {
    constexpr int32_t kFaulty = 66;
    constexpr int64_t kLeastTile = 32;
    const auto read = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
      int32_t value = 0;
      size_t written = 0;
      MEMOPT_CUBLAS(cublasLtMatmulAlgoConfigGetAttribute, &offer, attribute,
                    &value, sizeof(value), &written);
      return value;
    };
    if (read(CUBLASLT_ALGO_CONFIG_ID) != kFaulty)
      return false;
    const int64_t parts = std::max(read(CUBLASLT_ALGO_CONFIG_SPLITK_NUM), 1);
    return (form.depth % parts != 0 && form.depth / parts % kLeastTile == 0) ||
           (form.depth % kLeastTile != 0 && parts > form.depth % kLeastTile) ||
           longestLineBytes > INT32_MAX;
  }

  cublasLtHandle_t handle;
  MatmulForm form;
  size_t inputs;
  uint64_t workspaceBytes;
  int64_t longestLineBytes = 0;
  Cleanups cleanups;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t first = nullptr;
  cublasLtMatrixLayout_t second = nullptr;
  cublasLtMatrixLayout_t result = nullptr;
  cublasLtMatmulAlgo_t algorithm{};
};

class MatmulKernels final : public KernelProvider {
public:
  explicit MatmulKernels(Device &device) : device(device) {
    MEMOPT_CUBLAS(cublasLtCreate, &handle);
    cleanups.add(MEMOPT_FUNCTION(CublasLt, cublasLtDestroy), handle);
  }

  Kernel prepare(const Launch &launch) override {
    std::map<int64_t, Product> &sizes = products[signatureOf(launch)];
    sizes.try_emplace(launch.slots, handle, launch, launch.slots);
    return [this, &sizes, &launch](std::span<Address> addresses, int64_t used) {
      sizes.try_emplace(used, handle, launch, used)
          .first->second.run(addresses, device.stream());
    };
  }

  const void *sharedState() const override { return nullptr; }
  bool usesWorkspace(const Launch &launch) const override {
    return std::ranges::any_of(
        products.at(signatureOf(launch)),
        [](const auto &size) { return size.second.usesWorkspace(); });
  }

private:
  Device &device;
  Cleanups cleanups;
  cublasLtHandle_t handle = nullptr;
  /// By signature, and by the slots in use.
  std::map<std::string, std::map<int64_t, Product>> products;
};

} // namespace

std::unique_ptr<KernelProvider> matmul::createProvider(Device &device) {
  return std::make_unique<MatmulKernels>(device);
}

} // namespace memopt::cuda
