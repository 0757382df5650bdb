"""The process of the command `memopt`."""

import gc
import importlib


def run() -> int:
    """PyTorch's objects live to the end, and to search them for garbage would take seconds."""
    gc.disable()
    cli = importlib.import_module("memopt.cli")
    gc.freeze()
    gc.enable()
    try:
        return int(cli.main())
    finally:
        gc.freeze()


if __name__ == "__main__":
    raise SystemExit(run())
