#include "memopt/Support/RowPacking.h"

#include "Fields.h"
#include "base/Error.h"
#include "memopt/Support/Module.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace memopt {

template <typename Packing, typename Visitor>
static void forEachField(Packing &packing, const Visitor &visit) {
  visit("micro_batches", packing.microBatches);
  visit("slots", packing.slots);
  visit("length", packing.length);
  visit("labels", packing.labels);
  visit("label_shift", packing.labelShift);
  visit("recorded", packing.recorded);
  visit("usual_turns", packing.usualTurns);
  visit("usual_tokens", packing.usualTokens);
  visit("usual_labels", packing.usualLabels);
}

std::optional<RowPacking> RowPacking::of(ModuleOp module) {
  const Attribute all = module->getAttr(attributes::kPacking);
  if (!all)
    return std::nullopt;
  const auto fields = dyn_cast<DictionaryAttr>(all);
  RowPacking packing;
  forEachField(packing, [&]<typename T>(StringRef key, T &field) {
    const auto get = [&]<typename Kind>(Kind) {
      const Kind value = fields ? fields.getAs<Kind>(key) : Kind();
      require(static_cast<bool>(value), "its packing lacks '", key.str(), "'");
      return value;
    };
    if constexpr (std::is_same_v<T, std::string>)
      field = get(StringAttr()).str();
    else if constexpr (std::is_same_v<T, double>)
      field = get(FloatAttr()).getValueAsDouble();
    else if constexpr (std::is_same_v<T, int64_t>)
      field = static_cast<int64_t>(
          get(IntegerAttr()).getValue().getLimitedValue(INT32_MAX));
    else
      field = get(DenseI64ArrayAttr()).asArrayRef();
  });
  return packing;
}

void RowPacking::attachTo(ModuleOp module) const {
  FieldWriter fields(module.getContext());
  forEachField(*this, std::ref(fields));
  module->setAttr(attributes::kPacking, fields.finish());
}

} // namespace memopt
