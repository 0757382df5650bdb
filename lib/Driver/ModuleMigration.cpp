// All that knows of earlier versions of a module. Imported ones are as they
// were.

#include "format/Migrate.h"
#include "memopt/Dialect/Exec/Ops.h"
#include "memopt/Driver/ModuleFile.h"
#include "memopt/Support/Module.h"

using namespace mlir;

namespace memopt::tools {

void migrateModule(ModuleOp module) {
  if (getInteger(module, attributes::kVersion) == kModuleVersion)
    return;
  module.walk([](exec::LoopOp loop) {
    loop.setOver(graph::symbolizeLoopKind(getText(loop, "memopt.over")));
    loop->removeAttr("memopt.over");
  });
  module.walk([](exec::LaunchOp op) {
    if (const auto launches = op.getOptions().getAs<IntegerAttr>("launches"))
      op.setLaunches(launches.getValue().getSExtValue());
    if (const auto sent = op.getOptions().getAs<IntegerAttr>("sent"))
      op.setSent(sent.getValue().getSExtValue());
    Launch launch = op.describe();
    migrateLaunch(launch);
    op.describeAs(launch);
  });
  setInteger(module, attributes::kVersion, kModuleVersion);
}

} // namespace memopt::tools
