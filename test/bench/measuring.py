"""The driver's figure for a process, sampled from outside it."""

import subprocess
import time

import pynvml


def run_and_watch(command):
    """Returns the process's output, and the highest figure that was seen for it, in bytes.

    Nothing else may use the GPU meanwhile: in a container, the driver has other process numbers.
    """
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    highest = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            highest = max(highest, sum(user.usedGpuMemory or 0 for user in users))
            time.sleep(0.001)
        assert process.returncode == 0, f"{command} exited with {process.returncode}"
        return process.stdout.read(), highest
