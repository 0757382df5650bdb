#include "memopt/Transforms/Passes.h"

#include "format/Error.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SETTARGET
#include "memopt/Transforms/Passes.h.inc"

namespace {

struct SetTarget : impl::SetTargetBase<SetTarget> {
  using Base::Base;

  void runOnOperation() override {
    try {
      Target::find(target).attachTo(getOperation());
    } catch (const Error &error) {
      emitError(UnknownLoc::get(&getContext()), error.what());
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace memopt
