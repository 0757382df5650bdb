"""The command `memopt`."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from memopt import cards, option_files, planning
from memopt.data.tasks import Task
from memopt.errors import DoesNotFitError, MemoptError
from memopt.log import say
from memopt.options import (
    EvalOptions,
    InputOptions,
    LossOptions,
    PlanOptions,
    RunOptions,
    listed,
    spell_flag,
)
from memopt.training import finetuning, merging

_HELP = {
    "task": f"what to learn: {', '.join(Task)} (default: inferred from the model and the columns)",
    "text_column": "the columns that the model reads, with commas between (default: those with"
    " known names)",
    "label_column": "the column of classes, scores or answers (default: the one with a known name)",
    "classes": "the classes in order, with commas between (default: the head's or the data's)",
    "encoding": "the encoding of text files, such as cp1251 (default: detected)",
    "chat_template": "a Jinja chat template to train with and save (default: the tokenizer's)",
    "language": "for Whisper, the language spoken, such as de (default: the tokenizer's, or none)",
    "batch_size": "rows in a step, or pairs of preferences, on all GPUs together (default 8)",
    "max_length": "the most tokens in a row; longer rows are truncated (default: what the model"
    " takes; for plan and export, at most 512)",
    "image_column": "the column of a chat's images, or none (default: the one that holds images)",
    "max_image_tokens": "leave out rows whose images take more tokens (default: no limit; for a"
    " plan, no images)",
    "budget": "the most that nvidia-smi may show, or min (default: what the card has free,"
    " less room for a desktop on it)",
    "host_budget": "the most host memory for each GPU (default: most of what is available)",
    "target": "a card's name, its profile, or cpu (default: this machine's GPU)",
    "precision": "bf16, fp16, fp32 or fp8 for products (default: the target's best)",
    "optimizer": "adamw, adamw8bit or sgd (default adamw)",
    "no_clip": "do not clip gradients to norm 1, which saves most of their memory",
    "loss": "cross-entropy or mse, for a module that gives logits (default: its own loss)",
    "lora_rank": "train LoRA adapters of this rank, and freeze the other weights (default: the rank"
    " of --adapter, or no adapters)",
    "lora_alpha": "adapters are scaled by this over the rank (default: the rank)",
    "use_rslora": "scale adapters by alpha over the root of the rank",
    "lora_dropout": "dropout on an adapter's input (default 0)",
    "lora_targets": "the ends of the names of modules to adapt (default all-linear)",
    "quantize": "store frozen weights as int8 or nf4, or auto for as many as the budget needs"
    " (default none)",
    "no_quantize": "globs of the weights that --quantize leaves out (default: none)",
    "no_double_quant": "keep NF4's scales in fp32, not in 8 bits",
    "train": "globs of the weights to train (default: all, or the adapters)",
    "freeze": "globs of the weights not to train (default: none)",
    "gpus": "how many GPUs share each batch (default 1)",
    "sharding": "what the GPUs divide: replicated (nothing), optimizer, gradients or parameters"
    " (default: as the budget needs)",
    "report": "write the memory report to this .json or .html file (default: only print it)",
    "device": "cuda or cpu (default: cuda where there is a GPU)",
    "steps": "how many steps to train (default: as many as --epochs takes)",
    "epochs": "passes over the data, such as 2 or 0.5 (default 3)",
    "seed": "the seed of dropout, shuffling and new weights (default 42)",
    "no_shuffle": "take the rows in the file's order",
    "lr": "the peak learning rate (default 5e-5, and for adapters 1 over the hidden size;"
    " for preferences 1e-6 and 1e-5)",
    "schedule": "how the rate falls after warm-up: linear, cosine or constant (default linear)",
    "warmup": "steps over which the rate rises, or below 1 their share of all (default 0)",
    "weight_decay": "the decay of weights, other than biases and norms (default 0)",
    "adam_beta1": "the decay of Adam's mean of gradients (default 0.9)",
    "adam_beta2": "the decay of Adam's mean of squared gradients (default 0.999)",
    "adam_epsilon": "added to the denominator of Adam's update (default 1e-8)",
    "max_grad_norm": "the norm to clip gradients to; 0 for none (default 1)",
    "save_every": "steps between checkpoints (default: only when stopped)",
    "resume": "go on from the checkpoint in --out, with that run's model, data and options",
    "adapter": "a saved adapter to start from, with its rank, alpha and targets (default: none)",
    "rendezvous": "HOST:PORT at which rank 0 waits for the others (default: the launcher's)",
    "check": "run slowly, in a way that exposes memory faults",
    "class_weights": "weigh each class's loss: balanced, a number for each class, or NAME=NUMBER"
    " for some (default: all 1)",
    "beta": "for preferences, how strongly the model is held to its start (default 0.1)",
    "eval_split": "the share of --data to evaluate and not train on, such as 0.1 (default: none)",
    "eval_every": "steps between evaluations (default: an epoch's)",
    "eval_on_start": "evaluate before any training too",
    "metric": "keep the weights that are best by this, such as loss, accuracy, f1 or rouge"
    " (default: keep the last, or with --patience the best by loss)",
    "patience": "stop after this many evaluations without a better metric (default: never)",
    "generate": "generate answers in each evaluation, for exact_match, f1 and rouge",
    "max_new_tokens": "the most tokens in a generated answer (default: a quarter more than the"
    " longest reference has)",
}
_GROUPS = {
    InputOptions: "inputs",
    PlanOptions: "planning, as in memopt-compile --help",
    RunOptions: "running, as in memopt-run --help",
    LossOptions: "the loss",
    EvalOptions: "evaluation",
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
            group.add_argument(spell_flag(name), default=argparse.SUPPRESS, help=_HELP[name], **how)


def _find_version() -> str:
    try:
        return version("memopt")
    except PackageNotFoundError:
        return "(not installed)"


class _PrintVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"memopt {_find_version()}")
        print(f"Python {platform.python_version()} on {platform.platform()}")
        print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
        print(*cards.describe(), sep="\n")
        parser.exit()


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="memopt", description="Fine-tunes a model within a GPU memory budget.")
    parser.add_argument(
        "--version",
        action=_PrintVersions,
        nargs=0,
        default=argparse.SUPPRESS,
        help="print the versions of memopt, the card, its driver and the libraries",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, **how: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("model", help="a name on the Hugging Face Hub, or a folder", **how)
        return command

    finetune = add_command(
        "finetune", "train a model on a table, for transformers to load", nargs="?"
    )
    finetune.add_argument(
        "--data",
        help="CSV, TSV, JSON, JSON Lines, Parquet, a spreadsheet, CoNLL or text; a folder of images"
        " or recordings; or a Hub data set (required, unless --resume or --config gives it)",
    )
    finetune.add_argument(
        "--eval-data", help="rows to evaluate, in any form that --data takes (default: none)"
    )
    finetune.add_argument("--out", help="the output folder (required, unless --config gives it)")
    finetune.add_argument(
        "--tensorboard", action="store_true", help="also log the metrics to OUT/tensorboard"
    )
    _add_options(finetune, InputOptions, PlanOptions, RunOptions, LossOptions, EvalOptions)
    plan = add_command(
        "plan", "say whether it will fit, and how fast; needs no GPU or weights", nargs="?"
    )
    _add_options(plan, InputOptions, PlanOptions)
    export = add_command("export", "write a model's ONNX graph for memopt-compile")
    export.add_argument(
        "-o", "--out", required=True, type=Path, help="the .onnx file to write (required)"
    )
    _add_options(export, InputOptions)
    summary = "add a run's adapter to its base model"
    merge = commands.add_parser("merge", help=summary, description=summary)
    merge.add_argument("run", help="the output folder of finetune")
    merge.add_argument("--out", required=True, help="the folder for the merged model (required)")
    merge.add_argument(
        "--base", help="the base model, if it has moved (default: where the run found it)"
    )
    merge.add_argument(
        "--dtype", help="the type to save: float32, bfloat16 or float16 (default: the base's)"
    )
    for command in (finetune, merge):
        command.add_argument(
            "--allow-pickle",
            action="store_true",
            help="load weights from pytorch_model.bin, which is a pickle",
        )
    for command in (finetune, plan):
        command.add_argument(
            "--config",
            help="a YAML file of options, which the command line overrides (default: none)",
        )
    return parser


def _add_config(command: str, given: dict[str, Any]) -> dict[str, Any]:
    """A plan takes what concerns it from the file of a run."""
    found = option_files.complete(given, given["config"])
    needed = "model" if command == "plan" else "out"
    if found[needed] is None:
        name = "a model" if command == "plan" else "--out"
        raise MemoptError(f"give {name}\nnote: see memopt {command} --help")
    planned = {"model", *InputOptions.__annotations__, *PlanOptions.__annotations__}
    return {n: x for n, x in found.items() if n != "config" and (command != "plan" or n in planned)}


def main(words: Sequence[str] | None = None) -> int:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        given: Any = vars(_make_parser().parse_args(words))
        command = given.pop("command")
        given = _add_config(command, given) if "config" in given else given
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
            say(f"error: {error}")
        return 3 if isinstance(error, DoesNotFitError) else 1
    except KeyboardInterrupt:
        return 1
    return 0
