#include "cuda/Kernel.h"

#include "base/Error.h"

#include <numeric>

namespace memopt::cuda {

uint32_t alignmentOf(const View &view) {
  return static_cast<uint32_t>(
      std::gcd(offsetDivisorOf(view) * sizeOf(view.dtype), kAlignment));
}

std::string signatureOf(const Launch &launch) {
  std::string text = launch.kernel;
  if (launch.slots > 0)
    text += concat(launch.sums ? " over " : " for ", launch.slots, " slots");
  for (const View *view : viewsOf(launch))
    text += concat(" ", view->operand, ":", nameOf(view->dtype),
                   describeShape(view->shape), describeShape(view->strides),
                   alignmentOf(*view));
  for (const auto &attribute : launch.attributes)
    text += concat(" ", attribute->name, "=", attribute->integer, ",",
                   describeShape(attribute->integers), std::hexfloat,
                   attribute->real);
  return text;
}

} // namespace memopt::cuda
