"""The driver's figure for memory, sampled from outside the process."""

import subprocess
import time
from contextlib import contextmanager

import pynvml

MIB = 2**20


@contextmanager
def open_gpu():
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByIndex(0)
    finally:
        pynvml.nvmlShutdown()


def watch(is_running):
    """The highest figure of any process that has left the GPU when `is_running` ends, in bytes.

    They cannot be told by their numbers, since in a container the driver has others. So no other
    process may leave meanwhile.
    """
    highest = {}
    with open_gpu() as gpu:
        while is_running():
            for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                highest[user.pid] = max(highest.get(user.pid, 0), user.usedGpuMemory or 0)
            time.sleep(0.001)
        # The driver may list a process for a moment after its end.
        for _ in range(200):
            present = {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
            if gone := highest.keys() - present:
                return max(highest[pid] for pid in gone)
            time.sleep(0.01)
    return 0


def run_and_watch(arguments):
    """The highest figure of any rank. What the process prints is dropped, but for its errors."""
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        highest = watch(lambda: process.poll() is None)
    assert process.returncode == 0, f"{arguments} exited with {process.returncode}"
    return highest
