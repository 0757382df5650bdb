"""Three epochs on Banking77 at batch 8, from start to exit: `memopt finetune` and the Trainer.

Both have the Trainer's defaults and bf16 compute. The Trainer pads each batch to its longest row.
memopt starts with an empty cache, so its time includes the export and the compilation.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import transformers
from memopt.data.tables import read_table
from memopt.training.metrics import read_last

from measuring import MIB, run_and_watch
from tools import DATA

TRAIN, TEST = DATA / "banking77/train.csv", DATA / "banking77/test.csv"


def run_trainer(name, seed, out):
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tables = [read_table(path).columns for path in (TRAIN, TEST)]
    intents = sorted(set(tables[0]["category"]))
    train, test = (
        [
            {"input_ids": ids, "labels": intents.index(intent)}
            for ids, intent in zip(tokenizer(t["text"])["input_ids"], t["category"], strict=True)
        ]
        for t in tables
    )
    head = transformers.AutoModelForSequenceClassification
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(
        head.from_pretrained(name, num_labels=len(intents), dtype="float32"),
        transformers.TrainingArguments(out, bf16=True, eval_strategy="epoch", seed=seed, **quiet),
        train_dataset=train,
        eval_dataset=test,
        processing_class=tokenizer,
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(-1) == p.label_ids).mean()},
    )
    trainer.train()
    trainer.save_model()
    last = [step for step in trainer.state.log_history if "eval_accuracy" in step][-1]
    Path(out, "metrics.jsonl").write_text(json.dumps(last))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--trainer-out", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trainer_out:
        run_trainer(arguments.model, arguments.seeds[0], arguments.trainer_out)
        return
    for seed in arguments.seeds:
        ours = ["-m", "memopt", "finetune", arguments.model, f"--seed={seed}"]
        ours += [f"--data={TRAIN}", f"--eval-data={TEST}", "--out"]
        theirs = [__file__, f"--model={arguments.model}", f"--seeds={seed}", "--trainer-out"]
        for side, line in (("memopt", ours), ("trainer", theirs)):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["MEMOPT_CACHE"] = f"{folder}/cache"
                start = time.perf_counter()
                highest = run_and_watch([sys.executable, *line, f"{folder}/run"])
                seconds = time.perf_counter() - start
                accuracy = read_last(Path(folder, "run"))["eval_accuracy"]
            print(f"{side:8} seed {seed}  {seconds:.1f} s  {highest // MIB} MiB  {accuracy:.2%}")


if __name__ == "__main__":
    main()
