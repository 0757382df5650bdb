"""An epoch on rows of mixed length, in `memopt finetune` and in Unsloth."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import transformers
from finetune_command import import_once, make_reporting_build, read_plan, time_finetune
from memopt.data.labels import IGNORED
from memopt.runtime.library import shuffle_rows
from model_folders import make_model_folder
from unsloth_peer import warm_up_unsloth
from workloads import Workload

BATCH_SIZE, SEED = 8, 42


@dataclass(frozen=True)
class Epoch:
    # Its model and adapters count, and its shape does not.
    workload: Workload
    tokenizer: str
    data: Path
    # In place of a whole epoch.
    steps: int | None


def _encode(tokenizer, row):
    """As `memopt finetune` does: the completion and an end token have labels."""
    prompt, completion = row["prompt"], row["completion"]
    prompt += "\n" if prompt[-1:].strip() and completion[:1].strip() else ""
    tokens = tokenizer(prompt + completion, return_offsets_mapping=True)
    ids, ends = tokens["input_ids"], (end for _, end in tokens["offset_mapping"])
    labels = [each if end > len(prompt) else IGNORED for each, end in zip(ids, ends, strict=True)]
    last = tokenizer.eos_token_id
    return {"input_ids": [*ids, last], "labels": [*labels, last]}


def encode_rows(tokenizer, data):
    return [_encode(tokenizer, json.loads(line)) for line in data.read_text().splitlines()]


def _order_rows(rows, first_epoch, steps):
    """In the order of `memopt finetune`."""
    epochs = range(first_epoch, first_epoch + math.ceil(steps * BATCH_SIZE / len(rows)))
    order = [index for epoch in epochs for index in shuffle_rows(SEED, epoch, len(rows))]
    return [rows[index] for index in order[: steps * BATCH_SIZE]]


def prepare_unsloth(epoch):
    """It warms up on other batches of the rows, and is timed on those that memopt takes."""
    model = make_model_folder(epoch.workload, epoch.tokenizer)
    rows = encode_rows(transformers.AutoTokenizer.from_pretrained(model), epoch.data)
    steps = epoch.steps or len(rows) // BATCH_SIZE
    warming, timed = (_order_rows(rows, first_epoch, steps) for first_epoch in (1, 0))
    lora = epoch.workload.lora
    time_steps = warm_up_unsloth(lambda: model, lora, warming + timed, BATCH_SIZE, steps)

    def measure():
        figures = time_steps()
        seconds, tokens = sum(figures["step_seconds"]), sum(len(r["input_ids"]) for r in timed)
        return figures | {"seconds": seconds, "elapsed_seconds": seconds, "tokens": tokens}

    return measure


def _summarize(timeline):
    seconds = [step["seconds"] for step in timeline.metrics]
    skipped = sum("skipped" in step for step in timeline.metrics)
    figures = {
        "step_seconds": seconds,
        "seconds": sum(seconds),
        "elapsed_seconds": seconds[0] + timeline.last_step - timeline.first_step,
        "tokens": sum(step.get("tokens", 0) for step in timeline.metrics),
        "loss": timeline.metrics[0]["loss"],
    }
    return figures | ({"remark": f"{skipped} steps changed no weight"} if skipped else {})


def prepare_memopt(epoch, budget, options, report, first_run):
    """`first_run` says how a run of one step fills the cache before the epoch.

    With "timed" it runs alone, and the cache is empty. With "shared" it runs beside the other
    cases. With None there is no such run.
    """
    model, lora = make_model_folder(epoch.workload, epoch.tokenizer), epoch.workload.lora
    words = [str(model), f"--data={epoch.data}", f"--batch-size={BATCH_SIZE}", f"--seed={SEED}"]
    words += [*lora.flags, f"--budget={budget}", *options]
    length = f"--steps={epoch.steps}" if epoch.steps else "--epochs=1"
    folder = tempfile.TemporaryDirectory()
    work = Path(folder.name)
    variables = {"MEMOPT_BUILD": make_reporting_build(work / "build", budget, report)}
    if first_run == "timed":
        variables |= {"MEMOPT_CACHE": work / "cache", "CUDA_CACHE_PATH": work / "cuda"}
        import_once()
    elif first_run == "shared":
        time_finetune("to fill the cache", [*words, "--steps=1"], variables)

    def measure():
        starts = {}
        with folder:
            if first_run == "timed":
                first = time_finetune("with an empty cache", [*words, "--steps=1"], variables)
                starts["empty"] = first.first_step
            timeline = time_finetune("the epoch", [*words, length], variables)
        starts |= {"full": timeline.first_step} if first_run else {}
        return _summarize(timeline) | {"start_seconds": starts, "planned": read_plan(report)}

    return measure
