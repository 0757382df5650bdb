import os

import lit.formats

config.name = "memopt"
config.test_format = lit.formats.ShTest(execute_external=False)
config.suffixes = [".mlir"]
config.test_exec_root = f"{lit_config.params['build']}/test/lit"
config.environment["PATH"] = os.pathsep.join(
    [f"{lit_config.params['build']}/bin", lit_config.params["llvm_tools"], os.environ["PATH"]]
)
