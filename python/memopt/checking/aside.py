"""Does work on another core, in a copy of this process."""

import io
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress

import torch

from memopt import binaries

# A copy of a process with threads may wait for ever on a lock that one of them held.
_PATIENCE_SECONDS = 60


def _work_in_silence(work: Callable[[], object]) -> None:
    binaries.end_with_parent()
    # So that it removes its temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # OpenMP's threads were not copied.
    torch.set_num_threads(1)
    with redirect_stderr(io.StringIO()), suppress(BaseException):
        work()


def _end(child: multiprocessing.process.BaseProcess) -> None:
    child.terminate()
    child.join(1)
    child.kill()
    child.join()


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """`work` may fail or never start, so it should only fill a cache.

    A new interpreter would take seconds to import PyTorch, and lack what the user has registered.
    """
    child = multiprocessing.get_context("fork").Process(target=_work_in_silence, args=(work,))
    with ExitStack() as undo:
        # The second is raised in a worker of a pool, which may have no children.
        with suppress(OSError, AssertionError):
            child.start()
            undo.callback(_end, child)
        yield
        if child.pid:
            child.join(_PATIENCE_SECONDS)
