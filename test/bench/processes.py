"""Calls functions in processes of their own: several at once, or one alone under watch."""

import multiprocessing.connection
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import torch
from memopt import cache

from measuring import watch

WANTS_TURN = "turn"


@dataclass(frozen=True)
class Task:
    name: str
    # It returns a dict of figures, or a function that does and needs the machine to itself.
    # A failure gives a dict with the key `error`.
    function: Callable
    arguments: tuple
    # What it needs of the card.
    gib: int = 0

    @property
    def log(self):
        return cache.find_root() / "bench/logs" / f"{self.name.replace('/', '-')}.txt"


def _serve(task, parent):
    with task.log.open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    # The parent may have replaced these, as pytest does.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    # A fork has none of its parent's OpenMP threads, and would wait for them.
    torch.set_num_threads(1)
    try:
        result = task.function(*task.arguments)
        if callable(result):
            parent.send(WANTS_TURN)
            parent.recv()
            result = result()
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]}
    parent.send(result)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    # An orderly exit can wait for torch.compile's workers, which end when this process has.
    os._exit(0)


class _Child:
    def __init__(self, task, context):
        task.log.parent.mkdir(parents=True, exist_ok=True)
        self.task, self.start, self.result = task, time.monotonic(), None
        self.pipe, self.its_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(task, self.its_end))
        self.process.start()

    def wants_turn(self):
        self.result = self.pipe.recv() if self.pipe.poll() else None
        return self.result == WANTS_TURN

    def finish(self):
        self.process.join()
        result = self.pipe.recv() if self.pipe.poll() else self.result
        if not isinstance(result, dict):
            result = {"error": f"its process ended with status {self.process.exitcode}"}
        return result | {"wall_seconds": round(time.monotonic() - self.start, 1)}


@contextmanager
def _pausing(children):
    """Stops them and all that they started, and lets what they queued on the card drain."""
    pending, paused = [psutil.Process(child.process.pid) for child in children], []
    try:
        while pending:
            with suppress(psutil.NoSuchProcess):
                (process := pending.pop()).suspend()
                paused.append(process)
                pending += process.children()
        time.sleep(0.2 if paused else 0)
        yield
    finally:
        for process in paused:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _try_device(device):
    torch.ones(1, device=device, requires_grad=True).sum().backward()
    return {}


class Processes:
    """Forks where that works, which saves each child the seconds that importing PyTorch takes."""

    def __init__(self, machine):
        self.machine, self.context = machine, multiprocessing.get_context("fork")
        trial = _Child(Task("fork", _try_device, (machine.device,)), self.context).finish()
        if "error" in trial:
            print(f"note: each process starts afresh, since a fork gave {trial['error']}")
            self.context = multiprocessing.get_context("spawn")

    def _watch(self, child):
        """Adds the driver's figure to the result."""
        highest = watch(child.process.is_alive) if self.machine.device == "cuda" else 0
        return child.finish() | {"bytes": highest or None}

    def run_alone(self, task):
        return self._watch(_Child(task, self.context))

    def _give_turn(self, child, others):
        with _pausing([other for other in others if other.process.is_alive()]):
            child.pipe.send(None)
            return self._watch(child)

    def run_together(self, tasks, jobs):
        """Yields each task with its result, as it ends."""
        waiting, running = list(tasks), []
        try:
            while waiting or running:
                for task in list(waiting):
                    used = sum(child.task.gib for child in running)
                    fits = not used or not task.gib or used + task.gib <= self.machine.gib
                    if fits and len(running) < jobs:
                        waiting.remove(task)
                        running.append(_Child(task, self.context))
                signs = {s: each for each in running for s in (each.pipe, each.process.sentinel)}
                running.remove(child := signs[multiprocessing.connection.wait(list(signs))[0]])
                is_timed = child.wants_turn()
                yield child.task, self._give_turn(child, running) if is_timed else child.finish()
        finally:
            for child in running:
                child.process.kill()
