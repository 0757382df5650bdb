"""Stops runs of today's `memopt finetune`, and keeps their folders. Those there never change.

usage: PYTHONPATH=test/support python test/compat/freeze_runs.py test/compat/VERSION/runs
"""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import tokenizers
import torch
import transformers

RECIPE = ["--batch-size=2", "--device=cpu", "--precision=fp32", "--schedule=constant", "--lr=0.01"]
ROWS = {
    "adapter.jsonl": '{"instruction": "a b", "input": "c", "output": "d"}\n'
    '{"instruction": "b a", "input": "d", "output": "c a"}\n',
    "classes.csv": "text,label\na b,1\nc,0\nb d,1.0\nd d,NA\n",
}
FLAGS = {"adapter.jsonl": ["--lora-rank=2"], "classes.csv": []}


def save_base(folder):
    vocabulary = {word: index for index, word in enumerate(["?", "</s>", *"abcd"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(
        folder
    )
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 6}
    config = transformers.LlamaConfig(num_attention_heads=2, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def stop_a_run(base, data, out):
    words = ["finetune", base, "--data", data, "--out", out, *RECIPE, *FLAGS[data.name]]
    log = out / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "memopt", *words, "--steps=999999"]) as process:
        while not log.exists() or not log.stat().st_size:
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)


if __name__ == "__main__":
    # A record names its base, which must be absent where the tests run.
    work = Path("/tmp/absent")
    save_base(work / "base")
    for name, rows in ROWS.items():
        (work / name).write_text(rows)
        stop_a_run(work / "base", work / name, work / Path(name).stem)
    shutil.move(work, sys.argv[1])
