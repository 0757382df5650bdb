"""Settles which figures a run's evaluations give, and which of them picks its best weights."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from memopt.data.prepared import Prepared
from memopt.data.rows import Rows
from memopt.data.tasks import Task
from memopt.errors import MemoptError
from memopt.models.heads import REFERENCE
from memopt.options import EvalOptions, Options, spell_flag
from memopt.runtime.library import Arrays
from memopt.runtime.sessions import Session
from memopt.training import answering, scores, text_scores
from memopt.training.scores import Figures
from memopt.training.steps import Step

# Under a launcher, only the first rank's figures count.
Scorer = Callable[[Step], Figures]

# For a task that has no metric of the name itself.
_SHORT_NAMES = {"f1": "f1_micro", "accuracy": "rewards/accuracies", "rouge": "rougeL"}
_SHORT_NAMES |= {"em": "exact_match", "rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


def check_options(options: Options, has_eval_data: bool) -> None:
    if has_eval_data and "eval_split" in options:
        raise MemoptError("give --eval-data or --eval-split, and not both")
    given = [name for name in EvalOptions.__annotations__ if name in options]
    if given and not has_eval_data and "eval_split" not in options:
        raise MemoptError(
            f"{spell_flag(given[0])} needs rows to evaluate; give --eval-data or --eval-split"
        )


def predict(step: Step, rows: Arrays) -> np.ndarray:
    """The model's outputs. Under a launcher, only the first rank gets any."""
    with tempfile.TemporaryDirectory() as work:
        step.ranks.call(Session.predict, rows, path := Path(work, "predictions"))
        outputs = {} if step.ranks.first else safetensors.numpy.load(path.read_bytes())
    logits: np.ndarray = outputs.get("logits", np.empty(0))
    return logits


def _score_pairs(beta: float, rows: Rows, size: int, step: Step) -> Figures:
    parts = [(predict(step, part), part[REFERENCE]) for part in rows.cut(size)]
    found, reference = (np.concatenate(each).reshape(-1, 2) for each in zip(*parts, strict=True))
    return scores.compare_pairs(found, reference, beta) if found.size else {}


def _score_head(task: Task, classes: Sequence[str], rows: Rows, size: int, step: Step) -> Figures:
    found: list[np.ndarray] = []
    meant: list[np.ndarray] = []
    for part in rows.cut(size):
        if (logits := predict(step, part)).size:
            found += list(logits if task.has_scores else logits.argmax(-1))
        meant += list(part["labels"])
    if not found:
        return {}
    if task == Task.TAGGING:
        return scores.compare_tags(found, meant, classes)
    if not task.has_scores:
        return scores.compare_classes(np.array(found), np.array(meant), classes)
    compare = scores.compare_numbers if task == Task.REGRESSION else scores.compare_sets
    return compare(np.array(found), np.array(meant))


def _choose_metric(options: Options, names: Sequence[str], subject: str) -> str | None:
    if "metric" not in options:
        return "loss" if "patience" in options else None
    asked = options["metric"].strip().lower().replace("-", "_").removeprefix("eval_")
    known = {name.lower(): name for name in names}
    for name in (asked, _SHORT_NAMES.get(asked, asked)):
        if name.lower() in known:
            return known[name.lower()]
    listed = ", ".join(known.values())
    raise MemoptError(f"--metric takes {listed} for {subject}, not '{options['metric']}'")


@dataclass
class Evaluation:
    rows: Rows
    size: int
    # The figure that picks the best weights. Without one, the last are kept.
    metric: str | None
    # Whether its labels are tokens, and not classes, so that the loss gives a perplexity.
    predicts_tokens: bool
    # Those that take a pass of their own: in every evaluation, and in the last alone.
    scorers: list[Scorer] = field(default_factory=list)
    last_scorers: list[Scorer] = field(default_factory=list)

    # Whether a scorer gives the loss too.
    scores_loss: bool = False
    answers: answering.Answers | None = None

    def check(self, step: Step) -> None:
        """Only the compiled step says whether its loss has an accuracy."""
        if self.metric == "accuracy" and (self.answers or not self.scorers):
            outputs = step.ranks.call(Session.describe)[0]["entries"]["evaluate"]["outputs"]
            if not any("hits" in name for name in outputs):
                raise MemoptError(
                    "--metric=accuracy needs a loss with one cross-entropy; give --metric=loss"
                )

    def run(self, step: Step, is_last: bool) -> Mapping[str, float | None]:
        """The keys of a line of the metrics. Every rank gets the same."""
        figures: Figures = {} if self.scores_loss else {**step.measure(self.rows.cut(self.size))}
        if self.metric == "accuracy":
            figures.setdefault("eval_accuracy", None)
        for scorer in self.scorers + self.last_scorers * is_last:
            figures |= {f"eval_{name}": x for name, x in step.ranks.share(scorer(step)).items()}
        return figures


def plan_for_module(rows: Rows, options: Options) -> Evaluation:
    for name in sorted(options.keys() & {"generate", "max_new_tokens"}):
        raise MemoptError(
            f"{spell_flag(name)} needs a model's name and a table; a module generates with"
            " memopt.compile or memopt.Seq2SeqTrainer"
        )
    metric = _choose_metric(options, ("loss", "accuracy"), "a module")
    labels = rows.take(np.arange(1)).get("labels")
    return Evaluation(rows, options["batch_size"], metric, np.ndim(labels) == 2)


def plan_for_task(prepared: Prepared, options: Options) -> Evaluation:
    task, rows = prepared.source.task, prepared.sets[1]
    classes = list(prepared.source.config.id2label.values()) if task.has_classes else []
    own = text_scores.NAMES if task in answering.TASKS else scores.NAMES.get(task, ())
    names = ("loss", *["accuracy"] * (not task.has_scores and task != Task.PREFERENCE), *own)
    metric = _choose_metric(options, names, f"the task {task}")
    evaluation = Evaluation(rows, options["batch_size"], metric, not task.has_classes)
    scorer = partial(_score_head, task, classes, rows, evaluation.size)
    if "generate" in options or (task in answering.TASKS and metric in own):
        evaluation.answers = answering.Answers(prepared, options)
        evaluation.scorers.append(evaluation.answers.score)
    elif "max_new_tokens" in options:
        raise MemoptError("--max-new-tokens needs --generate")
    elif task == Task.PREFERENCE:
        evaluation.scorers.append(
            partial(_score_pairs, prepared.source.beta, rows, evaluation.size)
        )
        evaluation.scores_loss = True
    elif metric in own or (metric and task.has_scores):
        evaluation.scorers.append(scorer)
    elif task.has_scores:
        evaluation.last_scorers.append(scorer)
    return evaluation
