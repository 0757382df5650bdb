#include "memopt/Transforms/Passes.h"

#include "base/Error.h"

using namespace mlir;

namespace memopt {
#define GEN_PASS_DEF_SETTARGET
#include "memopt/Transforms/Passes.h.inc"

namespace {

int64_t sumLibraryBytes(ModuleOp module) {
  DenseSet<OperationName> kinds;
  int64_t bytes = 0;
  module.walk([&](graph::Kernel kernel) {
    if (kinds.insert(kernel->getName()).second)
      bytes += kernel.getLibraryBytes();
  });
  return bytes;
}

struct SetTarget : impl::SetTargetBase<SetTarget> {
  using Base::Base;

  void runOnOperation() override {
    try {
      Target profile = Target::find(target);
      if (profile.isGpu())
        profile.runtimeBytes += sumLibraryBytes(getOperation());
      profile.attachTo(getOperation());
    } catch (const Error &error) {
      emitError(UnknownLoc::get(&getContext()), error.what());
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace memopt
