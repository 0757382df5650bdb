"""The epochs of a run: batches, the rate's schedule, evaluation and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from memopt.data.rows import Rows
from memopt.errors import MemoptError
from memopt.log import count
from memopt.options import FULL_RATE, Options
from memopt.runtime import library
from memopt.runtime.sessions import Session
from memopt.training import folders, metrics, picture
from memopt.training.best import Best
from memopt.training.evaluating import Evaluation
from memopt.training.progress import NotLearningError, Progress
from memopt.training.steps import Step


def find_rate(options: Options, done: int, total: int) -> float:
    """The schedules of the Hugging Face Trainer."""
    peak, warmup = options.get("lr", FULL_RATE), options.get("warmup", 0)
    warmup = math.ceil(warmup * total) if warmup < 1 else warmup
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


def count_steps(rows: int, size: int, options: Options) -> int:
    return options.get("steps") or math.ceil(options["epochs"] * math.ceil(rows / size))


def order_rows(
    rows: int, size: int, steps: range, options: Options
) -> Iterator[tuple[np.ndarray, int]]:
    """Each step's rows and epoch, as in memopt-run: the seed and the step's number decide."""
    order = np.arange(rows)
    for done in steps:
        epoch, place = divmod(done, math.ceil(rows / size))
        if (done == steps.start or not place) and not options.get("no_shuffle"):
            order = library.shuffle_rows(options["seed"], epoch, rows)
        yield order[place * size : (place + 1) * size], epoch


class Loop:
    def __init__(
        self, step: Step, rows: Rows, evaluation: Evaluation | None, out: Path, options: Options
    ) -> None:
        self._step, self._rows, self._evaluation = step, rows, evaluation
        self._out, self._options = out, options
        self._info = self._step.ranks.call(Session.read_info)[0]
        self._size, self.first = options["batch_size"], self._info["steps_done"]
        self._interval = options.get("eval_every") or math.ceil(len(rows) / self._size)
        self.total = count_steps(len(rows), self._size, options)
        self._done = self._saved = self.first
        self._best: Best | None = None

    def _make_batches(self) -> Iterator[library.Arrays]:
        steps = range(self.first, self.total)
        for indices, epoch in order_rows(len(self._rows), self._size, steps, self._options):
            yield self._rows.take(indices, epoch)

    def _save(self) -> None:
        self._step.ranks.call(Session.use_file, "save_checkpoint", self._out / folders.CHECKPOINT)
        self._saved = self._done
        if self._best:
            self._best.note_checkpoint()

    def _is_evaluation_due(self) -> bool:
        if not self._done:
            return self._options.get("eval_on_start", False)
        is_due = self._done % self._interval == 0 or self._done == self.total
        return is_due and self._evaluation is not None

    def _is_over(self) -> bool:
        return self._done >= self.total or bool(self._best and self._best.is_out_of_patience)

    def _write_line(self, log: metrics.Log, line: dict[str, Any]) -> dict[str, Any]:
        """With any evaluation. If that fails, a checkpoint follows, so the line must be there."""
        try:
            if self._evaluation and self._is_evaluation_due():
                figures = self._evaluation.run(self._step, self._done == self.total)
                # As in the Trainer, the weights that a run starts from are no candidate.
                best = self._best.judge(self._done, figures) if self._best and self._done else {}
                line = {**line, **figures, **best}
        finally:
            written = log.append(line, self._step.ranks.call(Session.read_info))
        return written

    def _pick_up(self, log: metrics.Log, progress: Progress) -> None:
        """Finds the best so far, and makes an evaluation that is owed before the next step."""
        lines = metrics.read_all(self._out, self._step.ranks.first) if self.first else []
        # Another machine's file may be gone.
        lines = self._step.ranks.share([x for x in lines if "best_step" in x] + lines[-1:])
        if self._evaluation and self._evaluation.metric:
            key, patience = f"eval_{self._evaluation.metric}", self._options.get("patience")
            judged = list({line["step"]: line for line in lines}.values())
            self._best = Best(self._step, self._out, key, patience or math.inf, judged)
        line = lines[-1] if lines else {"step": 0, "loss": None, "seconds": 0}
        if line["step"] == self.first and "eval_loss" not in line and self._is_evaluation_due():
            log.drop_last(self.first, self._step.ranks.call(Session.read_info))
            progress.tell_evaluation(self._write_line(log, line))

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
        line |= {"peak_share": result["peak_seconds"] / line["seconds"]}
        line |= {"skipped": True} if result["skipped"] else {}
        line |= {"tokens": result["tokens"]} if result["tokens"] else {}
        return result, line

    def _run_steps(self, log: metrics.Log, progress: Progress, asked: threading.Event) -> None:
        every = self._options.get("save_every")
        # No checkpoint may be left that is older than the result.
        saves_last = every or self._options.get("resume")
        for batch, upcoming in pairwise(chain(_ahead(self._make_batches()), [None])):
            assert batch is not None
            if self._is_over():
                return
            result, line = self._take_step(batch, upcoming, asked.is_set())
            progress.observe(self._write_line(log, line), result["label_count"] != 0)
            stops = result["stops"] and not self._is_over()
            if stops or (saves_last and self._is_over()) or (every and self._done % every == 0):
                self._save()
            if stops:
                progress.tell(end="")
                raise MemoptError(
                    f"stopped after step {self._done} of {self.total}, with a checkpoint; add"
                    " --resume to go on"
                )

    def _write_result(self, progress: Progress) -> None:
        best = self._best
        if best and self._done < self.total:
            waited = count(best.waited, "evaluation")
            progress.tell(f"stopped early at step {self._done}: {waited} gave no better {best.key}")
        if best and best.number:
            figure = f"{best.key} {best.value:.4f}"
            progress.tell(f"wrote {best.restore()} from step {best.number}, with {figure}")
        else:
            progress.tell(f"wrote {self._step.save(self._out)}")
        if not self._step.ranks.first:
            try:
                picture.draw(self._out, self._info["budget_bytes"])
            except MemoptError as error:
                progress.tell(f"warning: {error}")

    def run(self) -> None:
        """Trains to the last step or until patience runs out, and saves the result."""
        rank, options = self._step.ranks.first or 0, self._options
        has_perplexity = bool(self._evaluation and self._evaluation.predicts_tokens)
        budget, is_quiet = self._info["budget_bytes"], rank > 0
        progress = Progress(self.first, self.total, budget, is_quiet, has_perplexity)
        tensorboard = options.get("tensorboard", False) and rank == 0
        with (
            _catch_stop_signals() as asked,
            metrics.Log(self._out, rank, self.first, tensorboard) as log,
        ):
            try:
                if self.first:
                    progress.tell(f"resuming after step {self.first} of {self.total}")
                self._pick_up(log, progress)
                self._run_steps(log, progress, asked)
                self._write_result(progress)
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
