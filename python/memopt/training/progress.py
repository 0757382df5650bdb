"""Tells the user how a run is going, and stops one that learns nothing."""

import math
import shutil
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from memopt.errors import MemoptError
from memopt.log import say

# fp16 needs up to 16 skipped steps to find its loss scale.
_MOST_FAILURES_IN_A_ROW = 25
_CELLS = 16


class NotLearningError(MemoptError):
    """No checkpoint follows it, since the last one is more likely sound."""


def describe_bytes(size: float) -> str:
    power = min(max(int(math.log(max(size, 1), 1024)), 1), 4)
    return f"{size / 1024**power:.2f} {'KMGT'[power - 1]}iB"


def _describe_evaluation(line: Mapping[str, Any], has_perplexity: bool) -> list[str]:
    figures = {n[5:]: x for n, x in line.items() if n.startswith("eval_") and x is not None}
    loss, parts = figures.pop("loss", math.nan), []
    if (accuracy := figures.pop("accuracy", None)) is not None:
        parts = [f"accuracy {accuracy:.2%}"]
        parts += [f"perplexity {math.exp(min(loss, 700)):.4g}"] * (has_perplexity and not figures)
    parts += [f"{name} {value:.4f}" for name, value in figures.items()]
    return [f"eval loss {loss:.4f}", *parts, *["(best)"] * (line.get("best_step") == line["step"])]


class Progress:
    def __init__(
        self, first: int, total: int, budget: int, is_quiet: bool, has_perplexity: bool
    ) -> None:
        self._has_perplexity = has_perplexity
        self._first, self._total, self._budget, self._is_quiet = first, total, budget, is_quiet
        self._is_terminal = not is_quiet and sys.stderr.isatty()
        self._started = self._printed = time.monotonic()
        self._recent: list[Mapping[str, Any]] = []
        self._skips = self._failures = 0

    def tell(self, text: str = "", end: str = "\n") -> None:
        """In place of the bar."""
        if not self._is_quiet:
            say("\r\033[K" * self._is_terminal + text, end)

    def _count_skip(self, step: int, has_labels: bool) -> None:
        self._skips += 1
        self._failures += has_labels
        cause = "its loss or a gradient is not finite"
        cause = cause if has_labels else "its batch has no label to learn from"
        self.tell(f"warning: step {step} was skipped: {cause}")
        if self._failures == _MOST_FAILURES_IN_A_ROW:
            raise NotLearningError(
                f"{self._failures} steps in a row were not finite; check the data, or lower --lr"
            )
        if self._failures == step == self._total:
            raise NotLearningError(
                "no step was finite, so nothing was learned; check the data and the weights"
            )

    def _describe(self, line: Mapping[str, Any]) -> str:
        step, parts = line["step"], []
        if losses := [each["loss"] for each in self._recent if "skipped" not in each]:
            parts.append(f"loss {sum(losses) / len(losses):.4f}")
        parts += [f"{self._skips} skipped"] * bool(self._skips)
        if "eval_loss" in line:
            parts += _describe_evaluation(line, self._has_perplexity)
        else:
            seconds = sum(each["seconds"] for each in self._recent)
            tokens = sum(each.get("tokens", 0) for each in self._recent)
            at_peak = sum(each["peak_share"] * each["seconds"] for each in self._recent)
            each = f"{1000 * seconds / len(self._recent):.1f} ms"
            budget = f" of {describe_bytes(self._budget)}" * bool(self._budget)
            left = (time.monotonic() - self._started) * (self._total - step) / (step - self._first)
            parts += [
                f"{tokens / seconds:.0f} tokens/s" if tokens else each,
                f"{at_peak / seconds:.0%} of peak speed",
                describe_bytes(line["device_bytes"]) + budget,
                f"{timedelta(seconds=round(left))} left",
            ]
        return "  ".join([f"step {step}/{self._total}", *parts])

    def tell_evaluation(self, line: Mapping[str, Any]) -> None:
        """For one that follows no step of this start."""
        parts = _describe_evaluation(line, self._has_perplexity)
        self.tell("  ".join([f"step {line['step']}/{self._total}", *parts]))

    def observe(self, line: Mapping[str, Any], has_labels: bool) -> None:
        """Takes a line of the metrics."""
        step, quiet = line["step"], time.monotonic() - self._printed
        if "skipped" in line:
            self._count_skip(step, has_labels)
        else:
            self._failures = 0
        self._recent.append(line)
        stays = "eval_loss" in line or step == self._total
        is_due = quiet > 30 or step % math.ceil(self._total / 20) == 0
        if not (stays or step == self._first + 1 or (quiet > 0.2 if self._is_terminal else is_due)):
            return
        if self._is_terminal and not stays:
            bar = ("#" * (_CELLS * step // self._total)).ljust(_CELLS, ".")
            # A line that wrapped could not be redrawn.
            self.tell(f"{self._describe(line)}  {bar}"[: shutil.get_terminal_size()[0] - 1], "")
        else:
            self.tell(self._describe(line))
        self._recent, self._printed = [], time.monotonic()
