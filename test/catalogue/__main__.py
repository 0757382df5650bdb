"""The catalogue command: `python test/catalogue --help`."""

import gc
import os
import sys
from pathlib import Path

# The libraries read these as they load. A process that has threads or CUDA could not fork.
os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DEACTIVATE_ASYNC_LOAD": "1", "TQDM_DISABLE": "1"}
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "python"))

if __name__ == "__main__":
    # A worker is short-lived, and to search PyTorch's objects would take a third of its time.
    gc.disable()
    from sweep import main

    sys.exit(main(sys.argv[1:]))
