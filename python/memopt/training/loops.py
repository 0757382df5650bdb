"""The epochs of a run: batches, the rate's schedule, evaluation and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from memopt.data.rows import Rows
from memopt.errors import MemoptError
from memopt.options import FULL_RATE, Options
from memopt.runtime import library
from memopt.runtime.sessions import Session
from memopt.training import folders, metrics
from memopt.training.progress import NotLearningError, Progress
from memopt.training.steps import Step


def find_rate(options: Options, done: int, total: int) -> float:
    """The schedules of the Hugging Face Trainer."""
    peak, warmup = options.get("lr", FULL_RATE), options.get("warmup", 0)
    if done < warmup:
        return peak * (done / warmup)
    past = (done - warmup) / (total - warmup)
    shares = {"linear": 1 - past, "cosine": (1 + math.cos(math.pi * past)) / 2, "constant": 1}
    return peak * shares[options.get("schedule", "linear")]


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    asked = threading.Event()
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            # Under nohup, a run outlives its terminal.
            hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, *hangup):
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: asked.set()))
        yield asked


class Loop:
    def __init__(self, step: Step, sets: Sequence[Rows], out: Path, options: Options) -> None:
        self._step, self._sets, self._out, self._options = step, sets, out, options
        self._info = self._step.ranks.call(Session.read_info)[0]
        self._size, self.first = self._info["batch_rows"], self._info["steps_done"]
        self._epoch_steps = math.ceil(len(sets[0]) / self._size)
        self.total = options.get("steps") or options["epochs"] * self._epoch_steps
        self._done = self._saved = self.first

    def _make_batches(self) -> Iterator[library.Arrays]:
        """In memopt-run's order, which the seed and the number of the step decide."""
        rows, order = self._sets[0], np.arange(len(self._sets[0]))
        for done in range(self.first, self.total):
            epoch, place = divmod(done, self._epoch_steps)
            if (done == self.first or not place) and not self._options.get("no_shuffle"):
                order = library.shuffle_rows(self._options["seed"], epoch, len(rows))
            yield rows.take(order[place * self._size : (place + 1) * self._size], epoch)

    def _save(self) -> None:
        self._step.ranks.call(Session.use_file, "save_checkpoint", self._out / folders.CHECKPOINT)
        self._saved = self._done

    def _take_step(
        self, batch: library.Arrays, upcoming: library.Arrays | None, wants_stop: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The runtime's result, and the line of the metrics."""
        rate, decay = (
            find_rate(self._options, self._done, self.total),
            self._options.get("weight_decay", 0),
        )
        settings = {"learning_rate": rate, "weight_decay": decay, "wants_stop": wants_stop}
        started = time.perf_counter()
        result = self._step.train_ahead(batch, upcoming, settings)
        self._done += 1
        line = {
            "step": self._done,
            "loss": result["loss"],
            "seconds": time.perf_counter() - started,
        }
        line |= {"device_bytes": 0, "lr": rate, "grad_norm": result["gradient_norm"]}
        line |= {"skipped": True} if result["skipped"] else {}
        line |= {"tokens": result["tokens"]} if result["tokens"] else {}
        if self._sets[1:] and (self._done % self._epoch_steps == 0 or self._done == self.total):
            line |= self._step.measure(self._sets[1].cut(self._size))
        return result, line

    def _run_steps(self, log: metrics.Log, progress: Progress, asked: threading.Event) -> None:
        every = self._options.get("save_every")
        # No checkpoint may be left that is older than the result.
        saves_last = every or self._options.get("resume")
        for batch, upcoming in pairwise(chain(_ahead(self._make_batches()), [None])):
            assert batch is not None
            result, line = self._take_step(batch, upcoming, asked.is_set())
            progress.observe(
                log.append(line, self._step.ranks.call(Session.read_info)),
                result["label_count"] != 0,
            )
            stops = result["stops"] and self._done < self.total
            if (
                stops
                or (saves_last and self._done == self.total)
                or (every and self._done % every == 0)
            ):
                self._save()
            if stops:
                progress.tell(end="")
                raise MemoptError(
                    f"stopped after step {self._done} of {self.total}, with a checkpoint; add"
                    " --resume to go on"
                )

    def run(self) -> None:
        """Trains to the last step, and saves the result."""
        rank, options = self._step.ranks.first or 0, self._options
        progress = Progress(self.first, self.total, self._info["budget_bytes"], is_quiet=rank > 0)
        tensorboard = options.get("tensorboard", False) and rank == 0
        with (
            _catch_stop_signals() as asked,
            metrics.Log(self._out, rank, self.first, tensorboard) as log,
        ):
            try:
                self._run_steps(log, progress, asked)
                progress.tell(f"wrote {self._step.save(self._out)}")
            except (MemoptError, OSError) as error:
                # Ranks save together, and the others do not know of this error.
                is_sound = not isinstance(error, NotLearningError) and options.get("gpus", 1) == 1
                if is_sound and self._done > self._saved:
                    with suppress(MemoptError):
                        self._save()
                        progress.tell(
                            f"saved a checkpoint of step {self._done}; add --resume to go on"
                        )
                raise


def _ahead(batches: Iterator[library.Arrays]) -> Iterator[library.Arrays]:
    """Makes each batch while the step before it runs."""
    with ThreadPoolExecutor(1) as helper:
        making = helper.submit(next, batches, None)
        while (batch := making.result()) is not None:
            making = helper.submit(next, batches, None)
            yield batch
