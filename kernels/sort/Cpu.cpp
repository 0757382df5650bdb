#include "cpu/Kernel.h"
#include "kernels/sort/Contract.h"

namespace memopt::cpu::sort {

template <typename Key>
static void sortRows(const Call &call, DType type) {
  const Dimensions &shape = call.inputs[0].view->shape;
  const int64_t width = shape.back();
  const bool descending = flagAttribute(call.launch, "descending");
  call.threads.forEach(countElements(shape) / width, [&](int64_t row) {
    std::vector<Key> keys(width);
    std::vector<int64_t> order(width);
    call.inputs[0].load(row * width, width, keys.data(), type);
    sortPositions(keys.data(), order, descending);
    call.outputs[0].store(row * width, width, order.data(), DType::I64);
  });
}

void run(const Call &call) {
  if (isFloat(call.inputs[0].view->dtype))
    sortRows<float>(call, DType::F32);
  else
    sortRows<int64_t>(call, DType::I64);
}

} // namespace memopt::cpu::sort
