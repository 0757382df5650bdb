#ifndef MEMOPT_SUPPORT_FIELDS_H
#define MEMOPT_SUPPORT_FIELDS_H

#include "mlir/IR/Builders.h"

namespace memopt {

/// Collects the fields of a struct, for a dictionary on the module.
class FieldWriter {
public:
  explicit FieldWriter(mlir::MLIRContext *context) : b(context) {}

  template <typename T>
  void operator()(llvm::StringRef key, const T &field) {
    if constexpr (std::is_same_v<T, std::string>)
      fields.set(key, b.getStringAttr(field));
    else if constexpr (std::is_same_v<T, double>)
      fields.set(key, b.getF64FloatAttr(field));
    else if constexpr (std::is_same_v<T, bool>)
      fields.set(key, b.getBoolAttr(field));
    else if constexpr (std::is_integral_v<T>)
      fields.set(key, b.getI64IntegerAttr(field));
    else
      fields.set(key, b.getDenseI64ArrayAttr(field));
  }

  mlir::DictionaryAttr finish() { return fields.getDictionary(b.getContext()); }

private:
  mlir::Builder b;
  mlir::NamedAttrList fields;
};

} // namespace memopt

#endif
