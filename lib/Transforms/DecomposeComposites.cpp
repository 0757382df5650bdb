#include "memopt/Transforms/Passes.h"

#include "Rewriting.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_DECOMPOSECOMPOSITES
#include "memopt/Transforms/Passes.h.inc"

namespace {

struct DecomposeComposites
    : impl::DecomposeCompositesBase<DecomposeComposites> {
  void runOnOperation() override {
    for (bool changed = true; std::exchange(changed, false);) {
      rewriteEach(
          getOperation(), [&](graph::Builder &b, Operation *op) -> Value {
            auto composite = dyn_cast<graph::Composite>(op);
            const Value expanded = composite ? composite.decompose(b) : nullptr;
            if (!expanded)
              return nullptr;
            changed = true;
            return b.cast(expanded, elementOf(op->getResult(0)));
          });
    }
  }
};

} // namespace
} // namespace memopt
