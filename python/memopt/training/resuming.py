"""Completes the command that resumes a run from the run's record, and names any difference."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from memopt.data.rows import Rows
from memopt.data.sources import name_for_later
from memopt.data.tasks import parse_task
from memopt.errors import MemoptError
from memopt.log import say
from memopt.models import shards
from memopt.options import Hyperparameters, Options, spell_flag
from memopt.runtime import library
from memopt.training import folders, metrics, records
from memopt.training.adapters import FACTOR
from memopt.training.records import Record

# A path, a name on the Hub, a Dataset, a DataFrame, a list of dicts, or a tensor for each input.
Data = Any

# These belong to one start, and not to the run.
_NOT_KEPT = {"resume", "report", "rendezvous", "check"}
# These change where and how fast the same model trains.
_FREE = {"budget", "host_budget", "target", "device", "gpus", "sharding", "save_every"}
_FREE |= {"tensorboard", "allow_pickle", "task", *_NOT_KEPT}
_FREE |= {"eval_every", "eval_on_start", "patience", "generate"}
# A checkpoint suits any value of these. The rows are compared by themselves.
_ADJUSTABLE = {"steps", "epochs", "lr", "schedule", "warmup", "weight_decay", "precision"}
_ADJUSTABLE |= {"batch_size", "no_shuffle", "no_clip", "max_length", "lora_dropout"}
_ADJUSTABLE |= {*Hyperparameters.__annotations__}
_ADJUSTABLE |= {"encoding", "text_column", "label_column", "adapter", "chat_template"}
_ADJUSTABLE |= {"image_column", "max_image_tokens", "class_weights", "beta", "max_new_tokens"}


@dataclass(frozen=True)
class Command:
    model: str | torch.nn.Module | None
    data: Data | None
    eval_data: Data | None
    options: Options

    def list_sets(self) -> list[Data]:
        return [each for each in (self.data, self.eval_data) if each is not None]


def keep_options(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NOT_KEPT}


def _spell(name: str, value: object) -> str:
    if value is None:
        return f"no {spell_flag(name)}"
    spelled = ",".join(value) if isinstance(value, list) else value
    return spell_flag(name) + f"={spelled}" * (value is not True)


def _compare(out: Path, record: Record, given: Mapping[str, Any]) -> None:
    if record.task and "task" in given and parse_task(given["task"]) != record.task:
        raise MemoptError(f"{out} was started with --task={record.task}; leave out --task")
    knows_all = record.cells is not None
    for name, value in given.items():
        old = record.options.get(name)
        if name == "epochs" and "steps" in record.options.keys() - given.keys():
            was, now = _spell("steps", record.options["steps"]), _spell(name, value)
            say(f"warning: {out} was started with {was}, and {now} holds from here on")
            continue
        if name in _FREE or value == old or (old is None and not knows_all):
            continue
        difference = (
            f"{out} was started with {_spell(name, old)}, and this is {_spell(name, value)}"
        )
        if name not in _ADJUSTABLE:
            raise MemoptError(f"{difference}; leave that out, or give another --out")
        say(f"warning: {difference}, which holds from here on")


def recall(out: Path, record: Record, command: Command) -> Command:
    given = command.options
    _compare(out, record, given)
    kept = dict(record.options)
    if "epochs" in given:
        kept.pop("steps", None)
    data, eval_data, *_ = *record.tables, None, None
    for name, kept_as in {"data": data, "eval_data": eval_data}.items():
        if kept_as == "" and getattr(command, name) is None and record.finished is None:
            raise MemoptError(f"{out} was given its {name} as an object; give that again")
    is_other = command.eval_data is not None and name_for_later(command.eval_data) != eval_data
    if is_other and eval_data and kept.keys() & {"metric", "patience"}:
        say(f"warning: the best weights so far have their figure from {eval_data}")
    return replace(
        command,
        model=record.model if command.model is None else command.model,
        data=data or None if command.data is None else command.data,
        eval_data=eval_data or None if command.eval_data is None else command.eval_data,
        options=cast(Options, kept | given),
    )


def _recall_targets(checkpoint: Path, model: object) -> list[str]:
    """Names exactly the layers that have an adapter in the checkpoint."""
    factors = [name for name in shards.open_file(checkpoint) if not name.startswith("optimizer/")]
    adapted = {name.removesuffix(FACTOR) for name in factors if name.endswith(FACTOR)}
    # A target such as `fc` would name `head.fc` too. The last target that names a layer decides.
    endings = tuple(f".{name}" for name in adapted)
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    alike = {n for n, each in modules if n.endswith(endings) and isinstance(each, torch.nn.Linear)}
    ordered = sorted(adapted | alike, key=lambda name: (name.count("."), name))
    return ["!" * (name not in adapted) + name for name in ordered]


def _list_outside_blocks(model: torch.nn.Module) -> list[str]:
    """The weights of the linear layers in top-level modules that hold no numbered ones."""
    paths = [n.split(".") for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    names = [name.split(".") for name, _ in model.named_parameters()]
    # A module that only wraps another is no level of its own.
    is_wrapper = all(x[0] == names[0][0] and len(x) > 2 and not x[1].isdigit() for x in names)
    top = int(is_wrapper)
    backbones = {path[top] for path in paths if any(map(str.isdigit, path[top + 1 :]))}
    return [
        ".".join([*path, "weight"]) for path in paths if backbones and path[top] not in backbones
    ]


def _recall_unquantized(out: Path, model: object) -> list[str]:
    """A module's run keeps no program."""
    if isinstance(model, torch.nn.Module):
        return _list_outside_blocks(model)
    return [
        each["name"]
        for each in library.list_variables(out / folders.PROGRAM)
        if each["role"] == "Frozen" and "F" in each["dtype"] and len(each["shape"]) == 2
    ]


def recall_version_1(out: Path, command: Command) -> Command:
    """It recorded no options, and had another rate, and adapted and quantized fewer layers."""
    if not (checkpoint := out / folders.CHECKPOINT).exists() or not records.is_of_version_1(out):
        return command
    had: Options = {"lr": records.read_peak_rate(out)}
    if "lora_rank" in command.options and (targets := _recall_targets(checkpoint, command.model)):
        had["lora_targets"] = targets
    if command.options.get("quantize") in {"int8", "nf4"}:
        had["no_quantize"] = _recall_unquantized(out, command.model)
    return replace(command, options=had | command.options)


def is_finished(out: Path, record: Record, given: Options) -> bool:
    """A finished run goes on only if it is made longer, from a checkpoint of its last step."""
    if record.finished is None:
        return False
    # One that stopped early was given more steps than it took.
    had = record.options | {"steps": max(record.finished, record.options.get("steps", 0))}
    names = ["steps", "epochs", *["patience"] * ("patience" in had)]
    is_longer = any(cast(float, given.get(name, 0)) > had.get(name, 0) for name in names)
    if is_longer and (folders.count_saved_steps(out) or 0) >= record.finished:
        return False
    if is_longer and record.cells is not None:
        raise MemoptError(
            f"the run in {out} is finished, and has no checkpoint of its last step; "
            "train on from its result, into another --out"
        )
    say(f"the run in {out} is finished, at step {record.finished}")
    return True


def refuse_to_rewind(out: Path) -> None:
    """For a run without a record. Later steps beside an older result are a longer run's."""
    logged = max((line["step"] for line in metrics.read_all(out)), default=0)
    saved = folders.count_saved_steps(out) or 0
    if logged > saved and folders.is_result_newest(out):
        raise MemoptError(
            f"the run in {out} is finished, at step {logged}; its checkpoint is of step {saved}, so"
            " train on from its result, into another --out"
        )


def check_rows(out: Path, earlier: Record, now: Record, rows: Rows) -> None:
    if earlier.cells not in {None, now.cells}:
        raise MemoptError(f"{out} was trained on other rows; resume with the same --data")
    if earlier.data != (now.data if earlier.cells else records.hash_as_version_1(rows)):
        doubt = ", or are other rows" * (earlier.cells is None)
        say(
            f"warning: the rows encode differently than when {out} was stopped{doubt}; it goes on"
            " with these, and keeps its weights, optimizer state, step, task and classes"
        )
