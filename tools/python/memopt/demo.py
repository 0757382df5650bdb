"""Fine-tunes a pretrained encoder to tell which Python module a docstring is from."""

import argparse
import importlib
import inspect
import random
import shlex
import shutil
import subprocess
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from memopt import export

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("decimal", "logging", "mailbox", "math", "socket", "tarfile", "threading", "zipfile")
BATCH_ROWS = 16
LENGTH = 32


def collect_docstrings() -> list[tuple[str, int]]:
    """Real text that every machine has, labelled by its module."""
    labels: dict[str, int] = {}
    for label, name in enumerate(MODULES):
        for outer in vars(importlib.import_module(name)).values():
            if (getattr(outer, "__module__", None) or "").lstrip("_") != name:
                continue
            inner = list(vars(outer).values()) if inspect.isclass(outer) else []
            for member in (outer, *filter(callable, inner)):
                if isinstance(member.__doc__, str):
                    labels.setdefault(" ".join(member.__doc__.split()), label)
    rows = sorted(labels.items())
    random.Random(0).shuffle(rows)
    return rows


def encode(rows: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
    texts, labels = zip(*rows, strict=True)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(
        list(texts), padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt"
    )
    return {
        "input_ids": tokens["input_ids"],
        "attention_mask": tokens["attention_mask"],
        "labels": torch.tensor(labels),
    }


def run(*command: str | Path) -> None:
    words = [str(word) for word in command]
    print(f"\n$ {shlex.join(words)}", flush=True)
    if status := subprocess.run(words, check=False).returncode:
        raise SystemExit(status)


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and subprocess.run([tool, "-L"], capture_output=True, check=False).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, default=Path("build/bin"))
    parser.add_argument("--out", type=Path, default=Path("build/demo"))
    arguments = parser.parse_args()
    tools: Path = arguments.tools
    out: Path = arguments.out
    shutil.rmtree(out / "run", ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    rows = collect_docstrings()
    train, test = encode(rows[len(rows) // 5 :]), encode(rows[: len(rows) // 5])
    save_file(train, out / "train.safetensors")
    save_file(test, out / "test.safetensors")
    print(f"Exporting {MODEL}, to sort {len(rows)} docstrings into {len(MODULES)} modules")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(MODULES)
    )
    export(model, {name: column[:BATCH_ROWS] for name, column in train.items()}, out / "model.onnx")

    plan = ["--budget=1GiB"] if has_gpu() else ["--target=cpu", "--budget=380MiB"]
    program = out / "model.mopt"
    run(tools / "memopt-compile", *plan, out / "model.onnx", "-o", program)
    run(
        *(tools / "memopt-run", program, "--out", out / "run", "--epochs=4", "--lr=2e-4"),
        *("--data", out / "train.safetensors", "--eval-data", out / "test.safetensors"),
    )

    model.load_state_dict(load_file(out / "run/model.safetensors"))
    with torch.no_grad():
        correct = model.eval()(**test).logits.argmax(-1) == test["labels"]
    print(f"\nLoaded back into transformers, it gets {correct.float().mean():.0%} of the test set.")


if __name__ == "__main__":
    main()
