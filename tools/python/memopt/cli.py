"""The command `memopt`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

import transformers

from memopt import planning
from memopt.data.tasks import Task
from memopt.errors import DoesNotFitError, MemoptError
from memopt.options import InputOptions, PlanOptions, RunOptions, listed
from memopt.training import finetuning, merging

_HELP = {
    "task": f"{', '.join(Task)}; inferred where that is clear",
    "text_column": "one or several, with commas between",
    "label_column": "the classes, or the text to produce",
    "batch_size": "rows in a step, on all GPUs together (default 8)",
    "max_length": "longer rows are truncated (default: what the model takes)",
    "budget": "the most that nvidia-smi may show, or min (default: what the card has free)",
    "epochs": "default 3",
    "seed": "default 42",
}
_GROUPS = {
    InputOptions: "inputs",
    PlanOptions: "planning, as in memopt-compile --help",
    RunOptions: "running, as in memopt-run --help",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """With status 1, as every other failure."""
        raise MemoptError(f"{message}\nnote: see {self.prog} --help")


def _add_options(parser: argparse.ArgumentParser, *kinds: type) -> None:
    for kind in kinds:
        group = parser.add_argument_group(_GROUPS[kind])
        for name, annotation in kind.__annotations__.items():
            how: dict[str, Any] = {"type": annotation}
            if annotation is bool:
                how = {"action": "store_true"}
            elif annotation == Sequence[str]:
                how = {"action": "extend", "type": listed}
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, default=argparse.SUPPRESS, help=_HELP.get(name), **how)


def _find_version() -> str:
    try:
        return version("memopt")
    except PackageNotFoundError:
        return "(not installed)"


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="memopt", description="Fine-tunes a model within a GPU memory budget.")
    parser.add_argument("--version", action="version", version=f"memopt {_find_version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
        return command

    finetune = add_command("finetune", "train a model on a table, for transformers to load")
    finetune.add_argument("--data", required=True, help="CSV, TSV, JSON, JSON Lines or Parquet")
    finetune.add_argument("--eval-data", help="rows to evaluate after each epoch")
    finetune.add_argument("--out", required=True, help="the output folder")
    finetune.add_argument("--tensorboard", action="store_true", help="log to OUT/tensorboard")
    _add_options(finetune, InputOptions, PlanOptions, RunOptions)
    plan = add_command("plan", "say whether it will fit, and how fast; needs no GPU or weights")
    _add_options(plan, InputOptions, PlanOptions)
    export = add_command("export", "write a model's ONNX graph for memopt-compile")
    export.add_argument("-o", "--out", required=True, type=Path, help="the .onnx file")
    _add_options(export, InputOptions)
    merge = commands.add_parser("merge", help="add a run's adapter to its base model")
    merge.add_argument("run", help="the output folder of finetune")
    merge.add_argument("--out", required=True, help="the folder for the merged model")
    merge.add_argument("--base", help="the model that was trained, if it has moved")
    for command in (finetune, merge):
        command.add_argument("--allow-pickle", action="store_true", help="load pytorch_model.bin")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    transformers.logging.set_verbosity_error()
    try:
        given: Any = vars(_make_parser().parse_args(words))
        command = given.pop("command")
        if command == "export":
            planning.export_pretrained(given.pop("model"), given.pop("out"), given)
        else:
            actions: dict[str, Any] = {
                "finetune": finetuning.finetune,
                "plan": planning.plan,
                "merge": merging.merge,
            }
            actions[command](**given)
    except (MemoptError, OSError) as error:
        if not getattr(error, "is_reported", False):
            print(f"error: {error}", file=sys.stderr)
        return 3 if isinstance(error, DoesNotFitError) else 1
    except KeyboardInterrupt:
        return 1
    return 0
