// Convolutions on cuDNN's backend interface: the first engine that its
// heuristics name which is exact enough and fits the planned workspace.

#include "cuda/Cudnn.h"

#include "base/Error.h"
#include "kernels/convolution/Contract.h"

#include <algorithm>

namespace memopt::cuda {
namespace {

using Integers = std::vector<int64_t>;

class Descriptor {
public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    MEMOPT_CUDNN(cudnnBackendCreateDescriptor, type, &created);
    owner.reset(created, MEMOPT_FUNCTION(Cudnn, cudnnBackendDestroyDescriptor));
  }

  cudnnBackendDescriptor_t raw() const { return owner.get(); }

  template <typename T>
  Descriptor &set(Name name, Type type, const std::vector<T> &values) {
    MEMOPT_CUDNN(cudnnBackendSetAttribute, raw(), name, type,
                 std::ssize(values), static_cast<const void *>(values.data()));
    return *this;
  }
  template <typename T>
  Descriptor &set(Name name, Type type, T value) {
    return set(name, type, std::vector<T>{value});
  }
  Descriptor &set(Name name, const Integers &values) {
    return set(name, CUDNN_TYPE_INT64, values);
  }
  Descriptor &set(Name name, const Descriptor &part) {
    parts.push_back(part);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.raw());
  }

  bool tryToFinalize() const {
    return MEMOPT_FUNCTION(Cudnn, cudnnBackendFinalize)(raw()) ==
           CUDNN_STATUS_SUCCESS;
  }
  Descriptor &finalize() {
    MEMOPT_CUDNN(cudnnBackendFinalize, raw());
    return *this;
  }

  /// Fills `values` with as many of an attribute's elements as it has room for.
  template <typename T>
  std::vector<T> get(Name name, Type type, std::vector<T> values) const {
    int64_t count = 0;
    MEMOPT_CUDNN(cudnnBackendGetAttribute, raw(), name, type,
                 std::ssize(values), &count,
                 static_cast<void *>(values.data()));
    values.resize(std::min(count, std::ssize(values)));
    return values;
  }

  /// cuDNN fills descriptors that the caller has made.
  std::vector<Descriptor> getAll(Name name,
                                 cudnnBackendDescriptorType_t type) const {
    int64_t count = 1;
    if (type != CUDNN_BACKEND_ENGINE_DESCRIPTOR)
      MEMOPT_CUDNN(cudnnBackendGetAttribute, raw(), name,
                   CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr);
    std::vector<Descriptor> found;
    std::vector<cudnnBackendDescriptor_t> raws;
    while (std::ssize(raws) < count)
      raws.push_back(found.emplace_back(type).raw());
    if (count > 0)
      count = std::ssize(get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws));
    found.erase(found.begin() + count, found.end());
    return found;
  }

private:
  /// They outlive the descriptor that names them.
  std::vector<Descriptor> parts;
  std::shared_ptr<void> owner;
};

/// cuDNN's names for the parts of one of the three operations.
struct Operation {
  cudnnBackendDescriptorType_t type;
  Descriptor::Name image, filter, output, window, alpha, beta;
};

Operation operationOf(const ConvolutionForm &form) {
  if (form.image == ConvolutionForm::kResult)
    return {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA};
  if (form.filter == ConvolutionForm::kResult)
    return {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA};
  return {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
          CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA};
}

/// A tensor's id in cuDNN is one more than its position among the views.
class ConvolutionPlan {
public:
  ConvolutionPlan(cudnnHandle_t handle, const Launch &launch)
      : handle(handle), form(launch), views(viewsOf(launch)),
        // cuDNN takes two axes or three.
        rank(std::max<size_t>(views[0]->shape.size() - 2, 2)),
        graph(describeGraph()), plan(choosePlan(launch)) {}

  void run(std::span<Address> addresses, CUstream /*stream*/) {
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers{1, 2, 3})
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
             std::vector(addresses.begin(), addresses.begin() + 3))
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
             addresses.size() > 3 ? addresses[3] : nullptr)
        .finalize();
    MEMOPT_CUDNN(cudnnBackendExecute, handle, plan.raw(), pack.raw());
  }

private:
  /// cuDNN lists the channels second, wherever they lie.
  Descriptor describeTensor(int position) const {
    const View &view = *views[position];
    Integers shape = view.shape;
    shape.insert(shape.begin() + 1, rank + 2 - shape.size(), 1);
    Integers strides(shape.size(), 1);
    for (size_t axis = shape.size() - 1; axis-- > 0;)
      strides[axis] = strides[axis + 1] * shape[axis + 1];
    for (Integers *list : {&shape, &strides})
      std::rotate(list->begin() + 1, list->end() - 1, list->end());
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
             toCudnnDataType(form.dtype))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers{position + 1})
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
             Integers{std::min(alignmentOf(view), 32U)})
        .finalize();
  }

  Descriptor describeWindow() const {
    const auto listOf = [&](int64_t WindowForm::Axis::*field) {
      Integers list;
      for (const WindowForm::Axis &axis : std::span(form.axes).last(rank))
        list.push_back(axis.*field);
      return list;
    };
    const Integers padding = listOf(&WindowForm::Axis::padding);
    return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
             CUDNN_DATA_FLOAT)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
             CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Integers{std::ssize(padding)})
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS,
             listOf(&WindowForm::Axis::dilation))
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
             listOf(&WindowForm::Axis::stride))
        .finalize();
  }

  Descriptor describeGraph() const {
    const Operation names = operationOf(form);
    Descriptor operation(names.type);
    operation.set(names.image, describeTensor(form.image))
        .set(names.filter, describeTensor(form.filter))
        .set(names.output, describeTensor(form.output))
        .set(names.window, describeWindow())
        .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
        .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
        .finalize();
    return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
        .finalize();
  }

  /// On tensor cores, fp32 would be TF32.
  bool isExact(const Descriptor &engine) const {
    const auto notes =
        engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                   std::vector<cudnnBackendNumericalNote_t>(
                       CUDNN_NUMERICAL_NOTE_TYPE_COUNT));
    return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
      return note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
             note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
             note == CUDNN_NUMERICAL_NOTE_FFT ||
             note == CUDNN_NUMERICAL_NOTE_WINOGRAD ||
             (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE &&
              form.dtype == DType::F32);
    });
  }

  /// The engines that PyTorch avoids, for wrong sums or illegal accesses.
  bool isFaulty(const Descriptor &engine) const {
    const int64_t index =
        engine
            .get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, Integers(1))
            .at(0);
    const bool isForward = form.output == ConvolutionForm::kResult;
    if (rank == 3 && form.image == ConvolutionForm::kResult && index == 23)
      return true;
    return MEMOPT_FUNCTION(Cudnn, cudnnGetVersion)() >= 92300 &&
           (isForward ? index == 5 || index == 58 : index == 63);
  }

  static bool needsCompiling(const Descriptor &engine) {
    return std::ranges::count(
               engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                          CUDNN_TYPE_BEHAVIOR_NOTE,
                          std::vector<cudnnBackendBehaviorNote_t>(
                              CUDNN_BEHAVIOR_NOTE_TYPE_COUNT)),
               CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
  }

  /// Best first, but those that would take time to compile come last.
  std::vector<Descriptor> listConfigs(cudnnBackendHeurMode_t mode) const {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (!heuristics.tryToFinalize())
      return {};
    std::vector<Descriptor> ready;
    std::vector<Descriptor> compiled;
    for (const Descriptor &config : heuristics.getAll(
             CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
      for (const Descriptor &engine : config.getAll(
               CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR))
        if (isExact(engine) && !isFaulty(engine))
          (needsCompiling(engine) ? compiled : ready).push_back(config);
    ready.insert(ready.end(), compiled.begin(), compiled.end());
    return ready;
  }

  Descriptor choosePlan(const Launch &launch) const {
    int64_t least = INT64_MAX;
    for (const cudnnBackendHeurMode_t mode :
         {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      for (const Descriptor &config : listConfigs(mode)) {
        Descriptor candidate(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        candidate
            .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
            .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
        if (!candidate.tryToFinalize())
          continue;
        const Integers needed =
            candidate.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                          CUDNN_TYPE_INT64, Integers(1));
        least = std::min(least, needed.at(0));
        if (least <= workspaceBytesOf(launch))
          return candidate;
      }
    }
    if (least == INT64_MAX)
      fail("cuDNN has no kernel for ", signatureOf(launch));
    fail("cuDNN needs ", least, " bytes of workspace, and the plan has ",
         workspaceBytesOf(launch), ", for ", signatureOf(launch));
  }

  cudnnHandle_t handle;
  ConvolutionForm form;
  std::vector<const View *> views;
  size_t rank;
  Descriptor graph;
  Descriptor plan;
};

} // namespace

std::unique_ptr<KernelProvider> convolution::createProvider(Device &device) {
  return std::make_unique<CudnnKernels<ConvolutionPlan>>(device);
}

} // namespace memopt::cuda
