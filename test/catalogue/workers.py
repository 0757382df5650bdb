"""Runs each job in a forked process, which has all imports, and may crash, hang or grow."""

import multiprocessing
import time
from contextlib import suppress
from multiprocessing import connection

import psutil

_MOST_BYTES = 6 * 2**30


def _find_excess(family, most_seconds):
    """By CPU time, which a busy machine does not lengthen. A hang takes none."""
    if time.time() - family[0].create_time() > 10 * most_seconds:
        return f"it has not ended after {10 * most_seconds:g} s"
    if sum(sum(each.cpu_times()[:4]) for each in family) > most_seconds:
        return f"it takes over {most_seconds:g} s"
    if max(each.memory_info().rss for each in family) > _MOST_BYTES:
        return f"it takes over {_MOST_BYTES >> 30} GiB"
    return None


def _enforce_limits(worker, most_seconds):
    with suppress(psutil.NoSuchProcess):
        own = psutil.Process(worker.pid)
        family = [own, *own.children(recursive=True)]
        if excess := _find_excess(family, most_seconds):
            for each in family:
                each.kill()
            return excess
    return None


def run(work, jobs, count, most_seconds):
    """Calls `work` on each job, `count` at a time. Yields the jobs that ended early, and why."""
    jobs, running, excesses = iter(jobs), {}, {}
    while True:
        while len(running) < count and (job := next(jobs, None)):
            worker = multiprocessing.get_context("fork").Process(target=work, args=(job,))
            worker.start()
            running[worker] = job
        if not running:
            return
        connection.wait([worker.sentinel for worker in running], timeout=1)
        for worker in list(running):
            if worker.is_alive():
                excesses[worker] = excesses.get(worker) or _enforce_limits(worker, most_seconds)
                continue
            job, excess = running.pop(worker), excesses.pop(worker, None)
            if worker.exitcode:
                yield job, excess or f"its process ends with {worker.exitcode}"
