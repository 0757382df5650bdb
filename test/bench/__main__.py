"""The benchmark command: `python test/bench --help`."""

import os
import sys
from pathlib import Path

# PyTorch reads these as it loads. With the second, looking for a GPU does not start CUDA, which a
# forked process could then not use.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / "test/support"), str(ROOT / "python")]

if __name__ == "__main__":
    from benchmark import main

    sys.exit(main(sys.argv[1:]))
